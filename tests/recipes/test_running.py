"""`run` on datasets that are missing, unfinished, finished, grown or made by other steps."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.commands import cli
from shardmill.formats.dataset.output import Output
from shardmill.loaders import Records
from tests.helpers import (
    HERE,
    ROOT,
    arrays_in,
    file_hashes,
    save_tokenizer,
    train_bpe,
    write_bank,
    write_rows,
    write_samples,
)
from tests.helpers import run as run_command
from tests.jobs.scored import values
from tests.recipes.corpus import MEASURE, TOKENIZE, add_part, contents, selection, statuses

STEPS = [
    TOKENIZE,
    "dedup ${out} --prefer 'score desc'",
    "select ${out} --name clean --where 'not duplicate and score > 1'",
    f"annotate ${{out}} --split clean --map {MEASURE}",
    "annotate ${out} --split clean --percentile size",
    "select ${out} --name best --split clean --where 'size_percentile > 40' --repeats 'copies'",
    "select ${out} --name other --where 'n % 2 = 0' --max-tokens 2000 --best 'n desc'",
    "export ${out} --format npy --split best --out ${out}-flat",
]


def edited(number, old, new):
    assert old in STEPS[number]
    return [step.replace(old, new) if place == number else step for place, step in enumerate(STEPS)]


def files(name="web"):
    return file_hashes(name), file_hashes(f"{name}-flat")


def test_it_gives_what_the_commands_give_and_then_does_nothing(run, here):
    assert statuses(run(*STEPS, dry_run=True)) == ["would run"] * 8
    assert not (here / "web").exists()
    first = run(*STEPS)
    assert (first.status, statuses(first)) == ("written", ["ran"] * 8)
    assert "It keeps" in str(first)
    with shardmill.Session(workers=0):
        for step in STEPS:
            cli.main(shlex.split(step.replace("${out}", "by-hand")), standalone_mode=False)
    assert file_hashes("by-hand") == file_hashes("web")
    before = files()
    for dry_run in (True, False):
        assert statuses(again := run(*STEPS, dry_run=dry_run)) == ["done"] * 8
    assert (again.status, files()) == ("unchanged", before)
    assert statuses(run(*STEPS, overwrite=True)) == ["done"] * 8


def test_new_inputs_are_appended_and_every_later_step_follows(run):
    run(*STEPS)
    for part in (2, 3):
        add_part(part)
        before = files()
        planned = run(*STEPS, dry_run=True)
        assert (statuses(planned), planned.steps[0].reason) == (["would run"] * 8, "It has new inputs.")
        assert files() == before
        assert run(*STEPS).steps[0].summary.status == "appended"
        assert statuses(run(*STEPS)) == ["done"] * 8
    n, is_duplicate, size = (values("web", name) for name in ("n", "duplicate", "size"))
    assert len(n) == 39
    assert list(shardmill.info("web").attributes)[:3] == ["n", "score", "duplicate"], "as an export's columns"
    assert [own for own, marked in zip(n, is_duplicate, strict=True) if marked] == [101, 250, 350], "old rows win"
    assert [own for own, value in zip(n, size, strict=True) if value is not None] == values("web", "n", "clean")
    assert min(values("web", "n", "other")) > 200
    shardmill.export("web", format="npy", split="best", out="now", **HERE)
    assert Path("now/train.npy").read_bytes() == Path("web-flat/train.npy").read_bytes()
    best, ranks = selection("best"), values("web", "size_percentile")
    shardmill.prune("web", ["best", "size_percentile"])
    assert statuses(run(*STEPS)) == ["done"] * 4 + ["ran", "ran", "done", "done"]
    assert (selection("best"), values("web", "size_percentile")) == (best, ranks)


@pytest.mark.parametrize(
    ("steps", "redone"),
    [
        (edited(0, "--val-ratio 0", "--val-ratio 0 --no-eos"), range(8)),
        (edited(1, "desc", "asc"), [1, 2, 3, 4, 5, 7]),
        (edited(2, "score > 1", "score > 4"), [2, 3, 4, 5, 7]),
        (edited(2, "score > 1", "score >= 0"), [2, 3, 4, 5, 7]),
        (edited(4, "size", "length --name size_percentile"), [4, 5, 7]),
        (edited(6, "2000", "1000"), [6]),
        (edited(7, "npy", "freqtok"), [7]),
    ],
)
def test_an_edited_step_is_refused_and_then_redone_with_what_depends_on_it(run, steps, redone):
    run(*STEPS)
    before, (first, *others) = files(), redone
    with pytest.raises(DataError, match=rf"line {first + 3}: this step is not the one .*\n.* with --overwrite"):
        run(*steps)
    wanted = ["edited" if n == first else "would run" if n in others else "done" for n in range(8)]
    assert statuses(run(*steps, dry_run=True)) == wanted
    assert files() == before
    ran = [n for n, status in enumerate(statuses(run(*steps, overwrite=True))) if status == "ran"]
    assert ran[0] == first
    assert set(ran) <= set(redone)
    run(*steps, set={"out": "fresh"})
    assert contents("web") == contents("fresh")
    assert list(map(Path.read_bytes, Path("web-flat").glob("t*"))) == list(
        map(Path.read_bytes, Path("fresh-flat").glob("t*"))
    )
    assert statuses(run(*steps)) == ["done"] * 8


def test_marks_follow_the_score_that_they_prefer_by(run):
    steps = [TOKENIZE, "annotate web --percentile score --name rank", "dedup web --prefer 'rank desc'"]
    run(*steps)
    assert values("web", "duplicate").index(True) == 1
    steps[1] = "annotate web --percentile n --name rank"
    shardmill.annotate("web", percentile="length", name="rank", overwrite=True, **HERE)
    assert statuses(run(*steps, overwrite=True)) == ["done", "ran", "ran"]
    run(*(step.replace("web", "${out}") for step in steps), set={"out": "fresh"})
    assert contents("web") == contents("fresh")


@pytest.mark.parametrize("change", ["new", "append", "edit"])
def test_a_run_that_is_killed_at_any_commit_resumes_to_the_same_bytes(run, here, monkeypatch, change):
    steps = edited(2, "score > 1", "score >= 0") if change == "edit" else STEPS
    Path("web").mkdir()
    if change != "new":
        run(*STEPS)
        add_part(2) if change == "append" else None
    shutil.copytree(here, start := here.with_name(f"{here.name}-start"), symlinks=True)
    run(*steps, overwrite=change == "edit")
    calm, commit, commits = files(), Output.commit, []

    def commit_and_die(self, *arguments):
        commit(self, *arguments)
        commits.append(self)
        raise KeyboardInterrupt

    for name in ("web", "web-flat"):
        shutil.rmtree(name)
        if (start / name).exists():
            shutil.copytree(start / name, name)
    monkeypatch.setattr(Output, "commit", commit_and_die)
    while len(commits) < 20:
        try:
            run(*steps, overwrite=change == "edit" and not commits)
            break
        except KeyboardInterrupt:
            continue
    assert 3 <= len(commits) < 20
    assert files() == calm


@pytest.mark.parametrize("change", ["removed", "rewritten", "replaced", "limited"])
def test_inputs_that_have_not_only_grown_are_refused(run, change):
    add_part(2)
    step = f"{TOKENIZE} --max-samples 26" if change == "limited" else TOKENIZE
    run(step, "dedup web")
    add_part(3)
    if change == "removed":
        Path("corpus/part-1.jsonl").unlink()
    elif change == "rewritten":
        add_part(4).rename("corpus/part-2.jsonl")
    elif change == "replaced":
        step = step.replace("corpus", add_part(5, "other").parent.name)
    before = file_hashes("web")
    with pytest.raises(DataError, match="line 3: this step is not the one"):
        run(step, "dedup web")
    assert file_hashes("web") == before
    run(step, "dedup web", overwrite=True)
    run(step, "dedup ${out}", set={"out": "fresh"})
    assert contents("web") == contents("fresh")


def test_a_touched_file_and_a_further_input_are_no_edit(run):
    run(TOKENIZE)
    add_part(1)
    assert statuses(run(TOKENIZE)) == ["done"]
    add_part(2, "other")
    assert run(TOKENIZE.replace("corpus", "corpus other")).steps[0].summary.status == "appended"
    assert len(values("web", "n")) == 26


def test_an_edited_function_is_an_edit_also_when_inputs_were_added(run, here, monkeypatch):
    def write(value):
        (here / "mine.py").write_text(f"def convert(row): return {{'v': {value}}}")
        sys.modules.pop("mine", None)

    monkeypatch.syspath_prepend(here)
    write(1)
    run(step := "records corpus --map mine:convert --out web")
    write(222)
    add_part(2)
    with pytest.raises(DataError, match="another --map function"):
        run(step)
    run(step, overwrite=True)
    sys.modules.pop("mine")
    assert list(Records("web")) == [{"v": 222}] * 26


def test_an_edited_tokenizer_a_lost_file_and_a_pruned_attribute_are_noticed(run, here, tiny):
    (here / "tiny").unlink()
    shutil.copytree(tiny, here / "tiny")
    run(*STEPS[:3])
    before = file_hashes("web")
    max(arrays_in("web"), key=lambda path: path.stat().st_size).unlink()
    assert "ran" in statuses(run(*STEPS[:3]))
    assert file_hashes("web").keys() >= before.keys()
    shardmill.prune("web", "copies")
    assert statuses(run(*STEPS[:3])) == ["done", "ran", "done"]
    save_tokenizer(train_bpe(seed=1), here / "tiny")
    with pytest.raises(DataError, match=r"line 3: .* other tokenizer"):
        run(*STEPS[:3])


def test_several_steps_may_add_rows_to_one_dataset(run):
    add_part(2, "other")
    second = TOKENIZE.replace("corpus", "other") + " --append --where 'n > 205'"
    steps = [TOKENIZE, second, "dedup web"]
    assert statuses(run(*steps)) == ["ran"] * 3
    assert statuses(run(*steps)) == ["done"] * 3
    add_part(3)
    add_part(4, "other")
    run(*steps)
    assert [n for n in values("web", "n") if n % 50 == 6] == [106, 206, 306, 406]
    steps[1] = second.replace("205", "206")
    with pytest.raises(DataError, match=r"line 4: this step .* where = 'n > 205'"):
        run(*steps)
    run(*steps, overwrite=True)
    assert [n for n in values("web", "n") if n % 50 == 6] == [106, 306, 406]
    with pytest.raises(DataError, match="has rows of a `tokenize` that is no step"):
        run(TOKENIZE)


def assert_redone_as_from_scratch(run, steps, line, datasets=("web",)):
    with pytest.raises(DataError, match=f"line {line}: this step is not the one"):
        run(*steps)
    run(*steps, overwrite=True)
    run(*steps, set={"out": "fresh"})
    for name in datasets:
        assert contents(name) == contents(name.replace("web", "fresh"))
        shutil.rmtree(name.replace("web", "fresh"))
    assert set(statuses(run(*steps))) == {"done"}


def test_a_step_between_two_that_add_rows_sees_those_of_the_first(run):
    add_part(2, "other")
    steps = [TOKENIZE, "select ${out} --name first", TOKENIZE.replace("corpus", "other") + " --append"]
    run(*steps)
    assert statuses(run(*steps)) == ["done"] * 3
    add_part(3)
    assert_redone_as_from_scratch(run, steps, line=3)
    steps[1] += " --where 'n % 2 = 0'"
    assert_redone_as_from_scratch(run, steps, line=4)
    assert len(values("web", "n", "first")) == 14


def test_rows_are_made_again_under_every_kind_of_attribute_and_without_a_dropped_field(run):
    steps = [TOKENIZE, "annotate ${out} --signals --language", f"annotate ${{out}} --map {MEASURE}"]
    steps += ["dedup ${out} --spans", "select ${out} --name s --where \"main_script = 'Latin'\""]
    run(*steps)
    for old, new in ((" --keep n", ""), (" --keep score", " --no-eos")):
        steps[0] = steps[0].replace(old, new)
        assert_redone_as_from_scratch(run, steps, line=3)


@pytest.mark.parametrize("edit", ["files", "condition", "attribute", "order"])
def test_a_dataset_is_made_again_when_its_source_has_not_only_grown(run, edit):
    add_part(2, "other")
    steps = [TOKENIZE.replace("corpus", "corpus other"), "tokenize ${out} --tokenizer tiny --out ${out}-final"]
    run(*steps)
    if edit == "attribute":
        steps.insert(1, f"annotate ${{out}} --map {MEASURE}")
    else:
        inputs = {"files": "other", "condition": "corpus other --where 'n > 103'", "order": "other corpus"}[edit]
        steps[0] = TOKENIZE.replace("corpus", inputs)
    assert_redone_as_from_scratch(run, steps, 5 if edit == "attribute" else 3, ["web", "web-final"])


def test_what_no_step_makes_any_more_is_not_read(run, here, monkeypatch):
    def write(result):
        (here / "mine.py").write_text(f"def measure(batch): return dict.fromkeys({result}, [1] * len(batch['text']))")
        sys.modules.pop("mine", None)

    monkeypatch.syspath_prepend(here)
    write(["a", "b"])
    steps = [TOKENIZE, "annotate web --map mine:measure", "select web --name s --where 'b = 1'"]
    run(*steps, export := "export web --format npy --split s --out flat")
    with pytest.raises(UsageError, match="line 4: no earlier step makes .* 's'"):
        run(TOKENIZE, export)
    write(["a"])
    with pytest.raises(UsageError, match="line 5: no earlier step makes .* 'b'"):
        run(*steps, overwrite=True)
    sys.modules.pop("mine")
    assert list(shardmill.info("web").attributes) == ["n", "score", "a"]


def test_a_recipe_that_only_appends_says_how_to_start_again(run):
    run(f"{TOKENIZE} --append")
    with pytest.raises(DataError, match="take --append out of line 3"):
        run(f"{TOKENIZE} --append --no-eos", overwrite=True)


def test_what_the_recipe_did_not_make_is_not_replaced_without_the_flag_nor_lost(run):
    steps = [TOKENIZE, "annotate web --percentile n"]
    run(*steps)
    shardmill.select("web", name="mine", where="n_percentile > 50", **HERE)
    mine = selection("mine")
    add_part(2)
    with pytest.raises(DataError, match="line 4: This would change the selections 'mine'"):
        run(*steps)
    with pytest.raises(DataError, match="the selection 'mine', which would be lost"):
        run(f"{TOKENIZE} --no-eos", steps[1], overwrite=True)
    assert selection("mine") == mine


def test_an_export_of_another_dataset_is_not_replaced(run):
    steps = [TOKENIZE, "export ${out} --format npy --out flat"]
    run(*steps)
    before = file_hashes("flat")
    add_part(2)
    with pytest.raises(DataError, match=r"line 4: .* already holds another export"):
        run(*steps, set={"out": "other"})
    assert file_hashes("flat") == before


def test_a_dataset_that_is_made_from_another_follows_it(run):
    steps = [TOKENIZE, "select web --name s --where 'score > 3'", "tokenize web --split s --tokenizer tiny --out final"]
    run(*steps, "dedup final")
    add_part(2)
    assert statuses(run(*steps, "dedup final")) == ["ran"] * 4
    assert values("final", "n") == values("web", "n", "s")
    steps[1] = steps[1].replace("3", "6")
    assert statuses(run(*steps, "dedup final", overwrite=True)) == ["done", "ran", "ran", "ran"]
    assert values("final", "n") == values("web", "n", "s")


def test_images(run):
    steps = ["index tars --out index", "bank index features --name b", "select index --name s --max-tokens 5"]
    for part in range(2):
        write_samples(Path(f"tars/{part}.tar"), range(4 * part, 4 * part + 4))
        write_bank(Path(f"features/features_{part}.pt"), range(4 * part, 4 * part + 4))
        assert statuses(run(*steps, "verify index")) == ["ran"] * 3 + ["looked"]
    found = shardmill.info("index")
    assert (found.banks["b"]["rows"], found.selections["s"]["rows"]) == (8, 5)
    assert run(*steps, "info index --html page.html").status == "unchanged"
    assert Path("page.html").exists()


def test_a_dataset_of_version_2_gets_no_rows_that_the_step_does_not_ask_for(run):
    shutil.copytree(ROOT / "tests/stored/v2/records", "web")
    with pytest.raises(DataError, match="earlier release"):
        run("records corpus --out web")


def test_a_failed_step_names_its_line_and_the_earlier_ones_say_what_they_dropped(run, capsys):
    write_rows(Path("corpus/part-2.jsonl"), [{"text": " ", "n": 1, "score": 1}])
    with pytest.raises(DataError, match=r"r\.yaml, line 4: The selection would have 0 of 13"):
        run(TOKENIZE, "select web --name s --where 'n < 0'")
    assert "1 dropped (blank)" in capsys.readouterr().err


def test_the_command_runs_on_ray_and_imports_no_torch(here):
    Path("r.yaml").write_text("variables: {out: web}\nsteps:\n" + "".join(f"  - {step}\n" for step in STEPS[:3]))
    done = run_command("run", "r.yaml", "--set", "out=set", "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert [step["status"] for step in json.loads(done.stdout)["steps"]] == ["ran"] * 3
    assert "Step 3 of 3: select set --name clean" in done.stderr
    assert " torch.nn\n" not in done.stderr
