"""`annotate --signals` as a command, and what `show`, `select` and the manual make of its attributes."""

import random
import re
import shutil

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import shardmill
from shardmill import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.rows.signals import FILTERS, STATISTICS
from shardmill.loaders import Records, SftExamples, TokenDocuments
from tests.helpers import HERE, ROOT, write_rows
from tests.jobs.annotate import signals_oracle as oracle

MANUAL = (ROOT / "docs/signals.md").read_text()
SQL = {verdict: " ".join(sql.split()) for verdict, sql in re.findall(r"```sql\n-- (\w+)\n(.*?)```", MANUAL, re.DOTALL)}
LETTERS = {"en": "abcdefghij", "de": "äöüßklmnrs", "ru": "абвгдежзик"}


def prose(rng, language):
    def sentence():
        words = ["".join(rng.choices(LETTERS[language], k=5)) for _ in range(12)]
        return " ".join(["with", "the"] * (language == "en") + words) + "."

    return "\n".join(sentence() for _ in range(6))


def make_rows():
    """20 good rows in English, 10 in each of two other languages, and 5 bad ones."""
    rng = random.Random(0)
    rows = [{"text": prose(rng, language), "tag": language} for language in ["en"] * 20 + ["de", "ru"] * 10]
    good = rows[0]["text"]
    bad = ["Too short.", f"{good}\n{good}", f"{good}\nint main() {{", good.replace(".", ""), "- item\n" * 60]
    return rows + [{"text": text, "tag": "en"} for text in bad]


ROWS = make_rows()


@pytest.fixture(scope="module")
def annotated(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    source = write_rows(folder / "rows.jsonl", ROWS)
    shardmill.tokenize(source, tokenizer=tiny, out=folder / "set", keep="tag", val_ratio=0, **HERE)
    return shardmill.annotate(folder / "set", signals=True, **HERE)


@pytest.fixture(scope="module")
def with_language(annotated, tmp_path_factory):
    path = shutil.copytree(annotated.path, tmp_path_factory.mktemp("signals") / "set")
    return shardmill.annotate(path, map=lambda batch: {"language": list(batch["tag"])}, **HERE).path


def lost(path, where, **options):
    summary = shardmill.select(path, name="tried", where=where, dry_run=True, **options, **HERE)
    return summary.findings.get("nearly_all_dropped", {})


def test_the_stored_statistics_are_those_of_the_input(annotated):
    documents, expected = TokenDocuments(annotated.path), [oracle.statistics(row["text"]) for row in ROWS]
    stored = {name: documents.attribute(name).tolist() for name in STATISTICS}
    assert stored == {name: [own[name] for own in expected] for name in expected[0]}


@pytest.mark.parametrize(
    ("verdict", "passing"),
    [
        ("passes_gopher", [*range(20), 42, 43]),
        ("passes_c4", [*range(40), 41, 43]),  # a line needs no terminal punctuation
        ("passes_fineweb", [*range(40), 42]),
    ],
)
def test_a_verdict_and_the_manuals_sql_select_the_rows_that_pass(with_language, verdict, passing):
    assert np.flatnonzero(TokenDocuments(with_language).attribute(verdict)).tolist() == passing
    shardmill.select(with_language, name=f"by_{verdict}", where=SQL[verdict], **HERE)
    assert np.flatnonzero(TokenDocuments(with_language).attribute(f"by_{verdict}")).tolist() == passing


def test_the_manual_has_every_rule_and_explains_every_statistic():
    assert {verdict: " and ".join(rule.sql for rule in rules) for verdict, rules in FILTERS.items()} == SQL
    in_tables = {re.sub(r"\d+gram", "Ngram", name) for name in STATISTICS}
    assert set(re.findall(r"^\| `((?:gopher|c4|fineweb)_\w+)` \|", MANUAL, re.MULTILINE)) == in_tables


def test_a_rule_and_its_sql_agree_at_the_threshold_and_beside_it():
    connection = duckdb.connect()
    for name, rule in STATISTICS.items():
        bounds = np.array([bound for bound in (rule.least, rule.most) if bound is not None])
        step = np.spacing(bounds.astype(float)) if rule.type == "float" else 1
        values = np.concatenate([bounds - step, bounds, bounds + step]) if len(bounds) else np.array([True, False])
        in_sql = connection.from_arrow(pa.table({name: values})).project(rule.sql).fetchall()
        assert [holds for (holds,) in in_sql] == rule.holds(values).tolist(), name


def test_the_summary_says_how_each_script_fares(annotated):
    assert annotated.findings["scripts"] == {
        "Latin": {"rows": 35, "passes_gopher": 22, "passes_c4": 32, "passes_fineweb": 31, "without_stop_words": 11},
        "Cyrillic": {"rows": 10, "passes_gopher": 0, "passes_c4": 10, "passes_fineweb": 10, "without_stop_words": 10},
    }
    assert re.search(r"Cyrillic +10 +0\.0% +100\.0% +100\.0%", str(annotated))
    assert "11 rows in Latin script" in str(annotated)


def test_show_names_each_rule_that_a_row_fails_with_its_value_and_threshold(annotated):
    lines = shardmill.show(annotated.path, 40).splitlines()
    assert lines[1:4] == [
        "tag = 'en', main_script = 'Latin'",
        "passes_gopher = False",
        "  fails: gopher_word_count is 2, below 50",
    ]
    assert "  fails: fineweb_short_line_frac is 1.0, above 0.67" in lines
    assert "  fails: c4_has_curly_bracket is true" in shardmill.show(annotated.path, 42)
    assert "fails" not in shardmill.show(annotated.path, 0)


def test_a_failing_value_is_never_rounded_to_its_threshold():
    assert STATISTICS["gopher_alpha_word_frac"].failure(0.799962) == "gopher_alpha_word_frac is 0.79996, below 0.8"


def test_show_and_select_do_without_pruned_statistics(annotated, tmp_path):
    path = shutil.copytree(annotated.path, tmp_path / "set")
    shardmill.prune(path, list(STATISTICS), quiet=True)
    assert shardmill.show(path, 41).splitlines()[2:5] == [
        "passes_gopher = False",
        "passes_c4 = True",
        "passes_fineweb = False",
    ]
    assert list(lost(path, "passes_gopher")) == ["main_script"]


def test_select_says_which_scripts_it_drops_and_that_latin_rows_lack_stop_words(annotated, tmp_path):
    path = shutil.copytree(annotated.path, tmp_path / "set")
    text = str(shardmill.select(path, name="good", where="passes_gopher", **HERE))
    assert "by main_script: Cyrillic (10 of 10)\n" in text
    assert "in Latin script without English stop words (11 of 11)" in text


@pytest.mark.parametrize(
    ("where", "languages"),
    [
        ("PASSES_GOPHER", ["de", "ru"]),
        ("gopher_stop_word_count > 0 and length > 1", ["de", "ru"]),
        ("coalesce(passes_gopher, false)", ["de", "ru"]),
        ("passes_gopher or language = 'de'", ["ru"]),
        ("passes_gopher and language <> 'ru'", ["de"]),
        ("language = 'en' and passes_gopher", []),
        ("language <> 'en' or passes_gopher", []),
        ("passes_c4 and passes_fineweb", []),
        ("language = 'en'", []),
    ],
)
def test_select_names_the_languages_that_the_signals_drop_and_no_others(with_language, where, languages):
    expected = {"language": {language: {"dropped": 10, "of": 10} for language in languages}} if languages else {}
    expected |= {"main_script": {"Cyrillic": {"dropped": 10, "of": 10}}} if "ru" in languages else {}
    assert lost(with_language, where) == expected


def test_select_counts_only_the_rows_that_it_selects_among(with_language):
    shardmill.select(with_language, name="latin", where="main_script = 'Latin'", **HERE)
    assert lost(with_language, "passes_gopher", split="latin") == {"language": {"de": {"dropped": 10, "of": 10}}}


def test_an_append_is_extended_and_rows_without_a_language_yet_are_counted(annotated, tokenize, tmp_path):
    path = tokenize(write_rows(tmp_path / "a.jsonl", ROWS[:30]), keep="tag").path
    shardmill.annotate(path, signals=True, map=lambda batch: {"language": list(batch["tag"])}, **HERE)
    tokenize(write_rows(tmp_path / "b.jsonl", ROWS[30:]), keep="tag", append=True)
    shardmill.annotate(path, signals=True, **HERE)
    extended, at_once = (Dataset.open(each).manifest.attributes for each in (path, annotated.path))
    assert [name for name in at_once if extended[name].content != at_once[name].content] == []
    assert lost(path, "passes_gopher")["without_stop_words"] == {"Latin": {"dropped": 6, "of": 6}}


def test_an_empty_text_fails_and_a_missing_one_is_null(tmp_path):
    source = write_rows(tmp_path / "a.jsonl", [{"text": ""}, {"other": 1}, ROWS[0]])
    shardmill.records(source, out=tmp_path / "set", **HERE)
    shardmill.annotate(tmp_path / "set", signals=True, **HERE)
    records = Records(tmp_path / "set")
    assert [records.attribute(verdict).tolist() for verdict in FILTERS] == [[False, None, True]] * 3
    assert "passes_gopher = null\npasses_c4 = null" in shardmill.show(tmp_path / "set", 1)


def test_a_text_past_the_limit_is_refused_by_its_place(tokenize, monkeypatch):
    monkeypatch.setattr("shardmill.jobs.annotate.signals.LONGEST_TEXT", 10)
    path = tokenize(["short", "far too long"]).path
    with pytest.raises(DataError, match=r"line 2: the text has 12 characters"):
        shardmill.annotate(path, signals=True, **HERE)


def test_languages_are_also_named_when_they_are_dropped_through_another_selection(with_language, tmp_path):
    path, both = shutil.copytree(with_language, tmp_path / "set"), ["de", "ru"]
    shardmill.select(path, name="bad", where="not passes_gopher", **HERE)
    assert list(lost(path, "not bad")["language"]) == both
    shardmill.select(path, name="wanted", where="tag = 'en'", **HERE)
    shardmill.select(path, name="good", where="passes_gopher", split="wanted", **HERE)
    widened = shardmill.select(path, name="wanted", where="length > 0", overwrite=True, **HERE)
    assert list(widened.findings["nearly_all_dropped"]["language"]) == both


def test_an_example_is_judged_by_its_completion(smol, tmp_path):
    turns = [
        [("user", "?"), ("assistant", answer)]
        for answer in ("Река течёт через старый город весь год.", ROWS[0]["text"])
    ]
    chats = [{"messages": [{"role": role, "content": text} for role, text in each]} for each in turns]
    options = {"tokenizer": smol, "max_length": 999, "val_ratio": 0, "out": tmp_path / "set"}
    path = shardmill.sft(write_rows(tmp_path / "a.jsonl", chats), **options, **HERE).path
    shardmill.annotate(path, signals=True, **HERE)
    assert SftExamples(path).attribute("main_script").tolist() == ["Cyrillic", "Latin"]
    assert SftExamples(path).attribute("passes_fineweb").tolist() == [True, True]
