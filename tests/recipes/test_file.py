"""Reading and checking a recipe. A mistake must show before any step has started."""

import shlex

import pytest

import shardmill
from shardmill import UsageError
from shardmill.recipes.file import RecipeFile
from tests.helpers import HERE
from tests.jobs.scored import values
from tests.recipes.corpus import MEASURE, TOKENIZE


def words(text, **given):
    return [each.words for each in RecipeFile("r.yaml", text, given).command_lines()]


@pytest.mark.parametrize("value", ["a b", "it's", '"; touch x; "', "$(id) `id`", "${out}", "a\nb", "\\", "*", "日本"])
def test_a_value_stays_one_word(value):
    text = "variables: {a: x}\nsteps:\n  - info ${a} --html '<${a}>' \"${a}\""
    assert words(text, a=value) == [["info", value, "--html", f"<{value}>", value]]


def test_values_stay_as_typed_and_may_use_those_above():
    text = "variables:\n  a: 0.10\n  b: no\n  c: 007\n  d: ${a}/x\n  e: ''\n"
    text += "steps:\n  - info ${a} ${b} ${c} ${d} x${e} $${a} a$ $z"
    assert words(text) == [["info", "0.10", "no", "007", "0.10/x", "x", "${a}", "a$", "$z"]]
    assert words(text, a="2")[0][4] == "2/x"


@pytest.mark.parametrize(
    "step",
    [
        "select web --where \"a = ' \\ '\"",
        "shardmill select web --where \"a = ' \\ '\"  # a comment",
        "select web\n    --where \"a = ' \\ '\"",
        "select web \\\n    --where \"a = ' \\ '\"",
        ">-\n    select web\n    --where \"a = ' \\ '\"",
        "|\n    select web \\\n    # a comment\n      --where \"a = ' \\ '\"\n",
    ],
)
def test_a_step_may_be_written_as_in_a_script(step):
    assert words(f"steps:\n  - {step}") == [["select", "web", "--where", "a = ' \\ '"]]


def test_a_file_from_windows_is_the_same_recipe(here):
    text = f"\ufeffvariables:\r\n  out: wéb\r\nsteps:\r\n  - {TOKENIZE}\r\n"
    (here / "r.yaml").write_bytes(text.encode())
    assert shardmill.run("r.yaml", **HERE).steps[0].summary.path == str(here / "wéb")
    (here / "r.yaml").write_bytes(text.encode("utf-16"))
    with pytest.raises(UsageError, match="not UTF-8"):
        shardmill.run("r.yaml", **HERE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: A recipe has `steps`"),
        ("steps: []", "line 1: A recipe has `steps`"),
        ("step:\n  - info a", "'step' has no meaning"),
        ("steps:\n  - info a\nsteps:\n  - info b", "line 3: 'steps' is there twice"),
        ("steps:\n\t- info a", "line 2: this is no valid YAML"),
        ("steps:\n  - info a\n  - select a --where \"t = 'a: b'\"", "line 3: .* after `- >-`"),
        ("steps:\n  - select a --where \"t = 'a #b'\"", "line 2: a quote is not closed"),
        ("steps:\n  - info a\n  -\n", "line 3: this step is empty"),
        ("steps:\n  - info ${out}", "line 2: there is no variable 'out'"),
        ("steps:\n  - info ${out", r"line 2: `\$\{` begins a variable"),
        ("variables:\n  a: [x, y]\nsteps:\n  - info a", "line 2: the value of 'a' must be one word"),
        ("variables:\n  a:\nsteps:\n  - info a", "line 2: .* Pass --set a=VALUE"),
        ("variables: {a: x}\nsteps:\n  - info $a", r"line 3: write the variable 'a' as \$\{a\}"),
        ("variables: {a: x}\nsteps:\n  - info b/{{a}}", "line 3: write the variable 'a' as"),
        ("variables: {a: ''}\nsteps:\n  - info ${a}", r"line 3: \$\{a\} is empty"),
        ("steps:\n  - dedup a\n    select a --name b", "line 2: .* Is a dash missing"),
        ("steps:\n  - info s3://me:hush@bucket/a", "line 2: A URL holds a user name"),
        ("steps:\n  - !!python/object/apply:os.system [id]", "line 2: a step is a command line"),
    ],
)
def test_a_mistake_in_the_file_has_its_line(text, message):
    with pytest.raises(UsageError, match=message) as error:
        words(text)
    assert "hush" not in str(error.value)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("dedupe web", "'dedupe' cannot be a step"),
        ("prune web", "'prune' cannot be a step"),
        ("dedup web --treshold 0.9", "No such option.*--threshold"),
        ("dedup web --help", "No such option"),
        ("dedup web --threshold 3", "--threshold must be from 0.5 to 1"),
        ("dedup web --overwrite", "a step takes no --overwrite"),
        ("dedup web web", "Name each dataset once"),
        ("dedup web && touch x", "'&&' is for a shell"),
        ("select web", "Missing option '--name'"),
        ("select web --name a/b", "cannot be a name"),
        ("select web --name s --where 'score >'", "--where 'score >' is no valid SQL"),
        ("select web --name s --where 'scor > 3'", "no earlier step makes .* 'scor'. Is it 'score'?"),
        ("select web --name s --max-tokens 9 --best score", "does not say which end"),
        ("annotate web --percentile score --per topic", "no earlier step makes .* 'topic'"),
        ("select webb --name s", "there is no dataset at .*webb"),
        ("decontaminate web --against tests.jsonl", "there is no .*tests.jsonl"),
        ("tokenize corpus --tokenizer tiny --out web", "line 3 makes this dataset already"),
        ("tokenize --tokenizer tiny --out other", "Name some input"),
        ("select web --name s --where 'n > 1' --where 'n < 9'", "--where is given twice"),
        ("annotate web --model q.bin --name q", "there is no q.bin"),
        ("annotate web --map nowhere:f", "cannot be imported"),
        ("decontaminate web --against 'tests/*.csv'", "there is no "),
        ("tokenize web --split nope --tokenizer tiny --out f", "no earlier step makes .* 'nope'"),
        ("select web --name score", "line 3 makes 'score' already"),
    ],
)
def test_a_mistake_in_a_step_stops_the_run_before_its_first_step(run, here, step, message):
    with pytest.raises(UsageError, match=f"r.yaml, line 4: .*{message}"):
        run(TOKENIZE, step)
    assert not (here / "web").exists()


def test_two_steps_may_not_make_one_selection_in_two_ways(run):
    with pytest.raises(UsageError, match="line 5: line 4 makes 's' already"):
        run(TOKENIZE, "select web --name s", "select web --name s --fraction 0.5")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (["export web --format npy --out a", "export web --format freqtok --out a"], "makes this folder already"),
        (["export web --format npy --out a", f"{TOKENIZE} --append"], "adds to what line 4 has copied"),
        (["tokenize web --tokenizer tiny --out a", f"{TOKENIZE} --append"], "adds to what line 4 has copied"),
        (["export web --format jsonl --out a", "dedup web"], "adds to what line 4 has copied.* --column"),
    ],
)
def test_steps_that_would_give_another_result_on_the_next_run(run, steps, message):
    with pytest.raises(UsageError, match=f"line 5: .*{message}"):
        run(TOKENIZE, *steps)


def test_a_value_is_no_flag_and_an_unknown_variable_is_refused(run):
    with pytest.raises(UsageError, match="'--exact' comes from a variable"):
        run("dedup web ${out}", set={"out": "--exact"})
    with pytest.raises(UsageError, match="no variable 'outt' to set"):
        run(TOKENIZE, set=["outt=a"])


def test_odd_values_reach_their_commands(run, here):
    name = "it's $(touch x); -a b"
    run(
        TOKENIZE,
        f"annotate ${{out}} --map {MEASURE}",
        "select ${out} --name s --where '-size < 1'",
        set=[f"out={name}"],
    )
    assert len(values(here / name, "n", "s")) == 13
    assert sorted(path.name for path in here.iterdir()) == ["corpus", name, "r.yaml", "tiny"]
    assert shlex.quote(name) in str(run(TOKENIZE, set={"out": name}))
