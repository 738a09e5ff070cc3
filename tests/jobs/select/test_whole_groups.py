"""A held-out selection never separates a group of copies, among samples and among records."""

import json

import numpy as np
import pytest

import shardmill
from shardmill import DataError
from shardmill.loaders import Records, TarSamples
from tests.helpers import HERE, write_rows
from tests.jobs.pictures import index_images, saved, scene

PICTURES = 40


def images(numbers, quality=90):
    return [saved(scene(number, (64, 48)), quality=quality) for number in numbers]


@pytest.fixture
def index(tmp_path, small_stages):
    """Sample n shows the picture n % 40."""
    return index_images(tmp_path, [*images(range(PICTURES)) * 2, *images(range(PICTURES), 80)])


def rows_of(path, name, dataset=TarSamples):
    return np.flatnonzero(dataset(path).attribute(name))


def hold_out(path, **options):
    shardmill.select(path, name="held", **(options or {"fraction": 0.3}), **HERE)
    return shardmill.select(path, name="rest", where="not held", **HERE)


def test_a_fraction_takes_each_group_whole(index, tmp_path):
    shardmill.dedup(index, **HERE)
    hold_out(index)
    held, rest = rows_of(index, "held"), rows_of(index, "rest")
    assert 5 < len(set(held % PICTURES)) < 20
    assert len(held) == 3 * len(set(held % PICTURES))
    assert sorted([*held, *rest]) == list(range(3 * PICTURES))

    index_images(tmp_path, images(range(PICTURES), 70), append=True)
    with pytest.raises(DataError, match="'duplicate' covers only the first 120"):
        shardmill.select(index, name="held", fraction=0.3, **HERE)
    shardmill.dedup(index, **HERE)
    hold_out(index)
    assert rows_of(index, "held").tolist() == [*held, *(3 * PICTURES + held[: len(held) // 3])]


def test_the_copies_of_rows_that_a_condition_holds_out_are_left_out(index):
    shardmill.dedup(index, **HERE)
    shardmill.annotate(index, images=True, **HERE)
    lengths = TarSamples(index).attribute("length")
    summary = hold_out(index, where=f"length in ({lengths[3]}, {lengths[2 * PICTURES + 5]})")
    held = rows_of(index, "held")
    assert rows_of(index, "rest").tolist() == [
        row for row in range(3 * PICTURES) if row % PICTURES not in held % PICTURES
    ]
    assert summary.findings["dropped"]["with a held-out copy"] == 3 * len(set(held % PICTURES)) - len(held) > 0
    assert shardmill.select(index, name="dry", where="not held", dry_run=True, **HERE).findings == summary.findings


def test_selections_from_before_dedup_are_named_and_mended_by_overwrite(index):
    hold_out(index)
    held = rows_of(index, "held")
    assert set(held % PICTURES) & set(rows_of(index, "rest") % PICTURES)
    assert "'rest' may hold copies of held-out rows" in str(shardmill.dedup(index, **HERE))
    assert "'rest' is older than the marks 'duplicate'" in str(hold_out(index))
    shardmill.select(index, name="rest", where="not held", overwrite=True, **HERE)
    assert rows_of(index, "held").tolist() == held.tolist()
    assert set(rows_of(index, "rest") % PICTURES) == set(range(PICTURES)) - set(held % PICTURES)


def test_two_indexes_hold_out_the_same_pictures(tmp_path):
    paths = [index_images(tmp_path, images(range(PICTURES), quality), f"q{quality}") for quality in (90, 80)]
    shardmill.dedup(paths, **HERE)
    for path in paths:
        hold_out(path)
    assert 0 < len(rows_of(paths[0], "held")) < 25
    assert rows_of(paths[0], "held").tolist() == rows_of(paths[1], "held").tolist()


def test_records_with_one_prompt_stay_together(tmp_path, small_stages):
    rows = [{"id": number, "prompt": f"What is {number % 50} + 1?"} for number in range(150)]
    path = shardmill.records(write_rows(tmp_path / "rows.jsonl", rows), out=tmp_path / "records", **HERE).path
    shardmill.dedup(path, text_field="prompt", **HERE)
    hold_out(path)
    held = rows_of(path, "held", Records)
    assert len(held) == 3 * len(set(held % 50)) > 15
    assert len(held) + len(rows_of(path, "rest", Records)) == 150


def test_a_picture_that_one_index_holds_out_stays_out_of_the_other(tmp_path, small_stages):
    paths = [index_images(tmp_path, images(range(12), quality), f"q{quality}") for quality in (90, 80, 70)]
    shardmill.dedup(paths, **HERE)
    first_keys = [TarSamples(path).attribute("key")[picture] for picture, path in enumerate(paths)]
    hold_out(paths[0], where=f"key = '{first_keys[0]}'")
    with pytest.raises(DataError, match=f"'rest' of {paths[0]} keeps 'held' out with all copies"):
        hold_out(paths[1], where=f"key = '{first_keys[1]}'")
    assert not shardmill.info(paths[1]).selections
    shardmill.prune(paths[0], "rest")
    for path, key in zip(paths, first_keys, strict=True):
        shardmill.select(path, name="held", where=f"key = '{key}'", **HERE)
    for path in paths:
        shardmill.select(path, name="rest", where="not held", **HERE)
        assert rows_of(path, "rest").tolist() == list(range(3, 12))


def test_a_recipe_mends_the_rest_of_another_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = [f"records {name}-rows --out {name}" for name in "ab"] + ["dedup a b"]
    steps += [f"select {name} --name held --where \"source like '%test.jsonl'\"" for name in "ab"]
    steps += [f"select {name} --name rest --where 'not held'" for name in "ab"]
    (tmp_path / "recipe.yaml").write_text(json.dumps({"steps": steps}))
    files = {"a-rows/0": "pqr", "a-rows/1-test": "s", "b-rows/0": "pqt", "b-rows/1-test": "u", "b-rows/2-test": "q"}
    for number, (name, texts) in enumerate(files.items()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / f"{name}.jsonl", [{"text": text} for text in texts])
        if number >= 3:
            shardmill.run("recipe.yaml", **HERE)
            assert "".join(row["text"] for row in Records("a", "rest")) == ("pqr" if number == 3 else "pr")


@pytest.mark.parametrize("order", [("dedup", "select"), ("select", "dedup")])
def test_a_new_held_out_row_never_has_its_copy_in_the_rest(tmp_path, order):
    def store(*prompts):
        rows = [{"prompt": prompt, "test": prompt.isupper()} for prompt in prompts]
        source = write_rows(tmp_path / f"{prompts[0]}.jsonl", rows)
        return shardmill.records(source, keep="test", out=tmp_path / "records", append=True, **HERE).path

    steps = {
        "dedup": lambda **options: shardmill.dedup(path, text_field="prompt", **options, **HERE),
        "select": lambda **options: shardmill.select(path, name="held", where="test", **options, **HERE),
    }
    path, (first, second) = store("wheat", "rye", "OATS"), map(steps.get, order)
    first(), second(), shardmill.select(path, name="rest", where="not held", **HERE)
    store("HOPS", "malt")
    first(), second()
    assert Records(path, "rest")[1]["prompt"] == "rye"
    store("RYE")
    first()
    with pytest.raises(DataError, match="since new held-out rows are copies of its own"):
        second()
    second(overwrite=True)
    assert [row["prompt"] for row in Records(path, "rest")] == ["wheat", "malt"]


def store_prompts(folder, name, rows):
    source = write_rows(folder / f"{name}.jsonl", rows)
    return shardmill.records(source, keep=list(rows[0]), out=folder / name, **HERE).path


def prompts_in(path, name):
    return "".join(row["prompt"] for row in Records(path, name))


def test_a_held_out_selection_that_is_made_again_leaves_no_copy_in_another_dataset(tmp_path):
    paths = [store_prompts(tmp_path, texts, [{"prompt": text} for text in texts]) for texts in ("pqrs", "pqtu")]
    shardmill.dedup(paths, text_field="prompt", **HERE)

    def mark_for_testing(path, texts, **options):
        rows = [{**row, "is_a_test": row["prompt"] in texts} for row in Records(path)]
        marks = write_rows(tmp_path / f"marks-{texts}.jsonl", rows)
        return shardmill.annotate(path, from_=marks, on="prompt", keep="is_a_test", **options, **HERE)

    for path, texts in zip(paths, ("s", "pu"), strict=True):
        mark_for_testing(path, texts)
        shardmill.select(path, name="held", where="is_a_test", **HERE)
    for path in paths:
        shardmill.select(path, name="rest", where="not held", **HERE)
    assert prompts_in(paths[0], "rest") == "qr"

    with pytest.raises(DataError, match=f"'rest' of {paths[0]} keeps 'held' out with all copies"):
        mark_for_testing(paths[1], "pq", overwrite=True)
    assert prompts_in(paths[1], "held") == "pu"

    # To hold out fewer copies, or rows without one, leaks nothing.
    assert f"'rest' of {paths[0]}" in str(mark_for_testing(paths[1], "t", overwrite=True))
    assert prompts_in(paths[1], "held") == "t"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("held_out", ["row = 0", "copies > 1"])
def test_other_marks_leave_the_selections_that_a_fresh_start_gives(tmp_path, held_out, order):
    """By `topic`, the second dataset's first row becomes a copy. None of the first dataset's marks changes."""
    paths = []
    for name, rows in {"a": ["p1", "q2", "r3", "s4"], "b": ["t2", "p1", "u5", "v6"]}.items():
        records = [{"prompt": prompt, "topic": topic, "row": row} for row, (prompt, topic) in enumerate(rows)]
        paths.append(store_prompts(tmp_path, name, records))
    shardmill.dedup(paths[::order], text_field="prompt", **HERE)
    shardmill.select(paths[0], name="held", where="row = 3", **HERE)
    shardmill.select(paths[1], name="held", where=held_out, **HERE)
    for path in paths:
        shardmill.select(path, name="rest", where="not held", **HERE)
    assert "q" in prompts_in(paths[0], "rest")

    shardmill.dedup(paths[::order], text_field="topic", overwrite=True, **HERE)
    assert prompts_in(paths[0], "rest") == ("pr" if held_out == "row = 0" else "r")


def test_selections_that_keep_each_other_out_in_a_circle_leak_nothing(tmp_path):
    """In `a`, `y` keeps `x` out, and in `b`, `x` keeps `y` out. By `topic`, `b`'s `x` gains a copy of `a`'s "q"."""
    paths = []
    for name, rows in {"a": ["p1", "q2", "r3"], "b": ["t4", "u2", "v5"]}.items():
        records = [{"prompt": prompt, "topic": topic, "row": row} for row, (prompt, topic) in enumerate(rows)]
        paths.append(store_prompts(tmp_path, name, records))
    a, b = paths
    shardmill.dedup(paths, text_field="prompt", **HERE)
    shardmill.select(a, name="x", where="row = 0", **HERE)
    shardmill.select(b, name="y", where="row = 2", **HERE)
    shardmill.select(a, name="y", where="row = 2 and not x", **HERE)
    shardmill.select(b, name="x", where="(row = 0 or copies > 1) and not y", **HERE)
    shardmill.select(a, name="rest", where="not x", **HERE)

    with pytest.raises(DataError, match=f"'rest' of {a} keeps 'x' out with all copies, and 1 of its rows"):
        shardmill.dedup([a, b], text_field="topic", overwrite=True, **HERE)
    assert (prompts_in(b, "x"), prompts_in(a, "rest")) == ("t", "qr")

    shardmill.prune(a, "rest")
    shardmill.dedup([a, b], text_field="topic", overwrite=True, **HERE)
    shardmill.select(a, name="rest", where="not x", **HERE)
    assert (prompts_in(b, "x"), prompts_in(a, "rest")) == ("tu", "r")


def test_a_stand_in_is_found_again_when_only_the_marks_of_another_dataset_change(tmp_path):
    """The kept "p" fails the condition. By `prompt` its copy in `a` stands in for it; by `topic` only `b` has one."""
    paths = []
    for name, rows in {"a": ["p10", "p21", "q31"], "b": ["p11", "r41"]}.items():
        records = [{"prompt": prompt, "topic": topic, "good": good == "1"} for prompt, topic, good in rows]
        paths.append(store_prompts(tmp_path, name, records))
    shardmill.dedup(paths, text_field="prompt", **HERE)
    for path in paths:
        shardmill.select(path, name="clean", where="good and not duplicate", **HERE)
    assert [prompts_in(path, "clean") for path in paths] == ["pq", "r"]

    shardmill.dedup(paths, text_field="topic", overwrite=True, **HERE)
    assert [prompts_in(path, "clean") for path in paths] == ["pq", "pr"]
