import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.dataset import Dataset
from shardmill.loaders import TarSamples, TokenDocuments
from tests.helpers import HERE, ROOT, file_hashes, write_rows, write_samples

pytestmark = pytest.mark.usefixtures("small_stages")


@pytest.mark.parametrize("seed", range(2))
def test_the_join_is_that_of_a_dictionary(tokenize, tmp_path, small_units, seed):
    rng = random.Random(seed)
    keys = [rng.choice([None, *[f"u{rng.randrange(60)}"] * 9]) for _ in range(70)]
    source = write_rows(tmp_path / "in.jsonl", [{"text": f"a {n}", "url": key, "n": n} for n, key in enumerate(keys)])
    path = tokenize(source, keep=["url", "n"], val_ratio=0.3).path
    fields = {
        "score": lambda: rng.random(),
        "count": lambda: rng.randrange(-(2**62), 2**62),
        "good": lambda: rng.random() < 0.5,
        "why": lambda: "é" * rng.choice([0, 1, 11, 12, 23, 50]),
    }
    scores = {f"u{n}": {f: rng.choice([None, make(), make()]) for f, make in fields.items()} for n in range(15, 75)}
    side = [{"link": key, **own} for key, own in scores.items()]
    write_rows(tmp_path / "scores/a.jsonl", [*side[:30], side[40], {"link": None}])
    pq.write_table(pa.Table.from_pylist(side[30:]), tmp_path / "scores/b.parquet")

    options = {"from_": tmp_path / "scores", "on": "url=link", "keep": list(fields), **HERE}
    summary = shardmill.annotate(path, **options)
    for split in ("train", "val"):
        documents = TokenDocuments(path, split)
        for name in fields:
            expected = [scores.get(keys[n], {}).get(name) for n in documents.attribute("n")]
            assert documents.attribute(name).tolist() == expected
    assert summary.findings == {
        "matched": sum(key in scores for key in keys),
        "unmatched": sum(key not in scores for key in keys if key),
        "without_key": keys.count(None),
        "unused_keys": len(scores.keys() - set(keys)),
        "repeated_keys": 1,
    }
    assert "1 (no key)" in str(summary)
    assert shardmill.annotate(path, **options).status == "unchanged"
    shardmill.verify(path, quiet=True)


def test_an_index_joins_by_its_own_keys_and_again_after_an_append(tmp_path):
    index = shardmill.index(write_samples(tmp_path / "a.tar", [1, 2]), out=tmp_path / "index", **HERE).path
    (tmp_path / "scores.csv").write_text("\ufeffKey,score\r\n003,0.25\r\n001,1\r\n")
    options = {"from_": tmp_path / "scores.csv", "on": "key", "keep": "score", **HERE}
    printed = str(shardmill.annotate(index, **options))
    assert "lack their keys: 1 samples, such as '002'" in printed
    assert "only the files have: 1, such as '003'" in printed
    shardmill.index(write_samples(tmp_path / "b.tar", [3]), out=index, append=True, **HERE)
    shardmill.annotate(index, **options)
    assert TarSamples(index).attribute("score").tolist() == [1, None, 0.25]


def test_an_empty_key_is_no_key_on_either_side(tokenize, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"text": f"a {n}", "url": url} for n, url in enumerate(["", "u", None])])
    path = tokenize(rows, keep="url", val_ratio=0).path
    scores = write_rows(tmp_path / "s.jsonl", [{"url": "", "x": 1}, {"url": "u", "x": 2}])
    summary = shardmill.annotate(path, from_=scores, on="url", keep="x", **HERE)
    assert TokenDocuments(path).attribute("x").tolist() == [None, 2, None]
    assert (summary.findings["unmatched"], summary.findings["without_key"]) == (0, 2)


def test_a_command_computes_only_its_missing_fields_and_takes_no_other_options_for_the_rest(web, tmp_path):
    scores = write_rows(tmp_path / "s.jsonl", [{"id": 1, "other": 0, "x": 2, "y": 3}])
    shardmill.annotate(web, from_=scores, on="id", keep="x", **HERE)
    summary = shardmill.annotate(web, from_=scores, on="id", keep=["x", "y"], **HERE)
    assert [stage for stage in summary.stages if stage.startswith("send")] == ["send y"]
    assert [TokenDocuments(web).attribute(name).tolist()[:2] for name in "xy"] == [[None, 2], [None, 3]]
    copy = write_rows(tmp_path / "copy.jsonl", [{"id": 1, "x": 3}])
    for other in ({"keep": "x=y"}, {"keep": "x:text"}, {"on": "id=other"}, {"encoding": "latin-1"}, {"from_": copy}):
        with pytest.raises(DataError, match="already has another attribute named 'x'"):
            shardmill.annotate(web, **{"from_": scores, "on": "id", "keep": "x"} | other, **HERE)


def test_further_files_bring_the_values_of_appended_rows_and_of_no_others(tokenize, tmp_path):
    def store(ids, **options):
        return tokenize(
            write_rows(tmp_path / f"{ids[0]}.jsonl", [{"text": "a", "id": n} for n in ids]), keep="id", **options
        )

    def annotate(file, rows):
        write_rows(tmp_path / "scores" / file, [{"id": n, "x": n / 2, "s": "é" * n} for n in rows])
        shardmill.annotate(path, from_=tmp_path / "scores", on="id", keep=["x", "s"], **HERE)

    path = store([0, 1, 2]).path
    annotate("a.jsonl", [0, 2])
    store([3, 4], append=True)
    with pytest.raises(DataError, match="does not give the same values"):
        annotate("b.jsonl", [1, 3, 4])
    annotate("b.jsonl", [3, 4])
    assert TokenDocuments(path).attribute("x").tolist() == [0, None, 1, 1.5, 2]


def test_a_key_that_was_overwritten_does_not_change_old_values_unasked(web, tmp_path):
    def annotate(name, on, rows, **options):
        shardmill.annotate(web, from_=write_rows(tmp_path / f"{name}.jsonl", rows), on=on, keep=name, **options, **HERE)

    annotate("k", "id", [{"id": 0, "k": "x"}, {"id": 1, "k": "y"}])
    annotate("s", "k", scores := [{"k": "x", "s": 10}, {"k": "y", "s": 20}])
    annotate("k", "id", [{"id": 0, "k": "y"}, {"id": 1, "k": "x"}], overwrite=True)
    with pytest.raises(DataError, match="does not give the same values"):
        annotate("s", "k", scores)
    assert TokenDocuments(web).attribute("s")[:2].tolist() == [10, 20]


def test_an_integer_key_is_the_same_in_any_spelling(web, tmp_path):
    side = write_rows(tmp_path / "s.jsonl", [{"id": key, "x": x} for key, x in ((2, 0), ("0", 1), (1.0, 2), (1, 2.0))])
    shardmill.annotate(web, from_=side, on="id", keep="x", **HERE)
    assert TokenDocuments(web).attribute("x").tolist()[:4] == [1, 2, 0, None]


@pytest.mark.parametrize(
    ("side", "options", "error", "message"),
    [
        ([(1, 1), (2, 1), (1, 2)], {}, DataError, r"line 3: the key '1' has other values than in .*line 1\."),
        ([("001", 1)], {}, DataError, "No key of the files matches .* '001'; the documents have '0', '1', '2'"),
        ([(1, 1), (2, "a")], {}, DataError, "line 2: the field 'x' is text"),
        ([([1], 1)], {}, DataError, "line 1: the key .1. is neither text nor an integer"),
        ([(1, 1)], {"on": "url"}, DataError, "no attribute 'url'. It has .* pass --on NAME=FIELD"),
        ([(1, 1)], {"on": "id=uid"}, DataError, "there is no field 'uid', only 'id', 'x'. Name it with --on"),
        ([(1, 1)], {"on": "score=id"}, UsageError, "'score' is a float"),
        ([(1, 1)], {"keep": "y"}, DataError, "No row has the field 'y'"),
        ([(1, 1)], {"keep": "score=x", "overwrite": True}, DataError, "names the attribute from --keep score"),
    ],
)
def test_an_unclear_join_is_refused(web, tmp_path, side, options, error, message):
    file = write_rows(tmp_path / "s.jsonl", [{"id": key, "x": x} for key, x in side])
    with pytest.raises(error, match=message):
        shardmill.annotate(web, from_=file, **{"on": "id", "keep": "x"} | options, **HERE)
    assert list(shardmill.info(web).attributes) == ["id", "score", "lang"]


def test_a_key_with_half_a_character_costs_only_its_row(web, tmp_path):
    (tmp_path / "s.jsonl").write_text('{"id": 0, "x": 5}\n{"id": "\\ud83d", "x": 6}\n')
    options = {"from_": tmp_path / "s.jsonl", "on": "id", "keep": "x", **HERE}
    with pytest.raises(DataError, match=r"line 2: .*lone surrogate U\+D83D"):
        shardmill.annotate(web, **options)
    shardmill.annotate(web, skip_errors=True, **options)
    assert TokenDocuments(web).attribute("x").tolist()[:2] == [5, None]


class TestAnAttributeFromVersion2:
    """`chain` has 40 texts numbered `n`, a `rank` from `annotate --from` that equals `n`, and selections by that."""

    @pytest.fixture
    def chain(self, tmp_path):
        return shutil.copytree(ROOT / "tests/stored/v2/chain", tmp_path / "chain")

    def annotate(self, path, ranks, **options):
        file = path.with_name("ranks.jsonl")
        if not file.exists():
            write_rows(file, [{"n": n, "rank": rank} for n, rank in enumerate(ranks)])
        return shardmill.annotate(path, from_=file, on="n", keep="rank", **options, **HERE)

    def test_a_repeat_keeps_the_values_and_a_second_one_does_nothing(self, chain):
        top = Dataset.open(chain).manifest.selections["top"]
        assert "Its values have not changed" in str(self.annotate(chain, range(40)))
        assert TokenDocuments(chain).attribute("rank").tolist() == list(range(40))
        assert Dataset.open(chain).manifest.selections["top"] == top
        assert self.annotate(chain, range(40)).status == "unchanged"

    def test_it_is_extended_after_an_append(self, chain, tmp_path):
        more = write_rows(tmp_path / "more.jsonl", [{"text": f"sack {n}", "n": n} for n in (40, 41)])
        tokenizer = shardmill.info(chain).tokenizer["folder"]
        shardmill.tokenize(more, tokenizer=tokenizer, out=chain, val_ratio=0, keep="n", append=True, **HERE)
        self.annotate(chain, range(41))
        assert TokenDocuments(chain).attribute("rank").tolist() == [*range(41), None]
        assert self.annotate(chain, range(41)).status == "unchanged"

    @pytest.mark.parametrize("ranks", [[*range(39), 0], range(1, 41), range(39), [None, *range(1, 40)], "a" * 40])
    def test_other_values_are_refused_and_change_nothing(self, chain, ranks):
        before = file_hashes(chain)
        with pytest.raises(DataError, match="does not give the same values. Pass --overwrite"):
            self.annotate(chain, ranks)
        assert before.items() <= file_hashes(chain).items()
