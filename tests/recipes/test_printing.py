"""`info --recipe` must give the same content, whatever commands have led to a dataset."""

import random
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill import DataError, UsageError
from tests.helpers import HERE, ROOT, file_hashes, write_bank, write_rows, write_samples
from tests.recipes.corpus import add_part, contents, measure, statuses

KEPT = {"tokenizer": "tiny", "keep": ["n", "score"], "val_ratio": 0.1, **HERE}


def made_again(path, **variables):
    """Runs the dataset's recipe from another folder, and checks it. Gives the recipe."""
    Path("again.yaml").write_text(text := str(shardmill.info(path, recipe=True)))
    before = file_hashes(path)
    shardmill.run("again.yaml", set={"out": "again", **variables}, **HERE)
    assert contents("again") == contents(path), text
    assert set(statuses(shardmill.run("again.yaml", set={"out": "again", **variables}, **HERE))) == {"done"}, text
    assert set(statuses(shardmill.run("again.yaml", set=variables, **HERE))) == {"done"}, text
    assert file_hashes(path) == before
    return text


def test_a_plain_history_is_the_commands_as_they_were_given(here):
    shardmill.tokenize("corpus", out="web", eos=False, **KEPT)
    shardmill.annotate("web", map=measure, **HERE)
    shardmill.select("web", name="s", where="size > 9 or source not like '%${x}: #%'\n-- a\tnote", repeats=1.5, **HERE)
    shardmill.select("web", name="gone", **HERE)
    shardmill.prune("web", "gone")
    text = made_again("web")
    assert (
        f"- tokenize {here}/corpus --keep n --keep score --tokenizer {here}/tiny --val-ratio 0.1 --no-eos --out "
        in text
    )
    assert "- annotate ${out} --map tests.recipes.corpus:measure\n" in text
    assert "gone" not in text
    assert f"#   s: {contents('web')[1]['s']}" in text


@pytest.mark.parametrize("seed", range(2))
def test_any_history_of_appends_and_overwrites(here, seed):
    rng, parts = random.Random(seed), [1]

    def append():
        parts.append(rng.choice([n for n in range(40) if n not in parts]))
        shardmill.tokenize(rng.choice([add_part(parts[-1]), "corpus"]), out="web", append=True, **KEPT)

    commands = [
        append,
        append,
        lambda: shardmill.dedup("web", prefer="score desc", overwrite=rng.random() < 0.2, **HERE),
        lambda: shardmill.annotate("web", percentile="score", overwrite=True, **HERE),
        lambda: shardmill.select("web", name="unique", where="not duplicate", **HERE),
        lambda: shardmill.select("web", name="early", where="n between 100 and 199", **HERE),
        lambda: shardmill.select(
            "web", name="top", where=f"score_percentile > {rng.randrange(60)}", overwrite=True, **HERE
        ),
    ]
    shardmill.tokenize("corpus", out="web", **KEPT)
    for command in rng.choices(commands, k=25):
        try:
            command()
        except DataError as error:
            assert any(cause in str(error) for cause in ("no attribute", "covers only", "may only grow")), error
    for command in commands[2:5]:
        command()
    made_again("web")


def test_datasets_that_were_deduplicated_together_are_made_together(here):
    shardmill.tokenize("corpus", out="first", **KEPT)
    shardmill.dedup("first", **HERE)
    shardmill.select("first", name="unrelated", **HERE)
    shardmill.tokenize(add_part(2, "other"), out="second", **KEPT)
    shardmill.dedup(["first", "second"], **HERE)
    Path("again.yaml").write_text(text := str(shardmill.info("second", recipe=True)))
    shardmill.run("again.yaml", set={"out": "again", "partner1": "first-again"}, **HERE)
    assert contents("again") == contents("second")
    assert "unrelated" not in text
    assert set(statuses(shardmill.run("again.yaml", **HERE))) == {"done"}


def test_a_pruned_attribute_is_made_for_the_selection_that_needs_it(here):
    shardmill.tokenize("corpus", out="web", **KEPT)
    shardmill.annotate("web", map=measure, **HERE)
    shardmill.select("web", name="s", where="size >= 0", **HERE)
    shardmill.prune("web", "size")
    shardmill.run("-", text=str(shardmill.info("web", recipe=True)), set={"out": "again"}, **HERE)
    assert contents("again")[1]["s"] == contents("web")[1]["s"]


def test_an_index(here):
    shardmill.index(write_samples(Path("tars/b.tar"), range(4)), out="index", **HERE)
    shardmill.index(write_samples(Path("tars/a.tar"), range(4, 8)).parent, out="index", append=True, **HERE)
    shardmill.bank("index", write_bank(Path("b.pt"), range(8)), name="b", **HERE)
    shardmill.annotate("index", keep="json.uid", images=True, upright=False, **HERE)
    shardmill.annotate("index", from_=write_rows(Path("v.jsonl"), [{"key": "001", "v": 2}]), keep="v", **HERE)
    made_again("index")


def test_chats_keep_their_date_and_their_template_arguments(here):
    Path("t.jinja").write_text(
        "{{ strftime_now('%F') }}{{ mood }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    chat = {"messages": [{"role": "user", "content": "wheat?"}, {"role": "assistant", "content": "flour"}]}
    options = {"chat_template": "t.jinja", "template_arg": {"mood": "7"}, "max_length": 99, "tokenizer": "tiny"}
    shardmill.sft(write_rows(Path("c.jsonl"), [chat]), out="sft", date="2001-02-03", val_ratio=0, **options, **HERE)
    assert "2001-02-03" in shardmill.show("sft", 0)
    assert made_again("sft").count("--date 2001-02-03") == 1


def test_a_dataset_from_a_dataset_and_one_from_files_as_splits(here):
    shardmill.tokenize("corpus", out="web", **KEPT)
    shardmill.select("web", name="s", where="score > 3", **HERE)
    shardmill.tokenize("web", split="s", tokenizer="tiny", out="final", **HERE)
    made_again("final")
    shutil.rmtree("again")
    Path("a.txt").write_text("the mill")
    shardmill.tokenize(files=["a.txt"], tokenizer="tiny", out="texts", **HERE)
    made_again("texts")


def test_a_function_without_a_name_becomes_a_variable(here):
    shardmill.tokenize("corpus", out="web", **KEPT)
    shardmill.annotate("web", map=lambda batch: measure(batch), **HERE)
    text = str(shardmill.info("web", recipe=True))
    with pytest.raises(UsageError, match="'function1' has no value"):
        shardmill.run("-", text=text, **HERE)
    shardmill.run("-", text=text, set={"out": "again", "function1": "tests.recipes.corpus:measure"}, **HERE)
    assert contents("again") == contents("web")


def test_what_no_recipe_would_make_again_is_refused(here):
    with pytest.raises(DataError, match="an earlier release made its rows"):
        shardmill.info(ROOT / "tests/stored/v2/chosen", recipe=True)
    shardmill.tokenize("corpus", out="web", **KEPT)
    shardmill.annotate("web", percentile="score", name="rank", **HERE)
    shardmill.dedup("web", prefer="rank desc", **HERE)
    shardmill.annotate("web", percentile="n", name="rank", overwrite=True, **HERE)
    with pytest.raises(DataError, match="was computed before 'rank' changed"):
        shardmill.info("web", recipe=True)
    shardmill.prune("web", ["duplicate", "copies"])
    shardmill.select("web", name="s", **HERE)
    shardmill.tokenize(add_part(2), out="web", append=True, **KEPT)
    shardmill.select("web", name="q", split="s", fraction=0.5, **HERE)
    shardmill.select("web", name="s", **HERE)
    with pytest.raises(DataError, match="what 'q' selects from has grown since"):
        shardmill.info("web", recipe=True)
