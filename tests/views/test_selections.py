"""`info` on selections: the funnel on the page, and `--split`."""

import html
import re
from collections import Counter

import pytest

import shardmill
from shardmill import DataError
from tests.helpers import HERE, stored, write_rows, write_samples, write_texts
from tests.jobs.scored import select


@pytest.fixture
def path(tokenize, tmp_path):
    rows = [{"text": f"<i>row {n}</i> " + "wheat " * n, "n": n, "lang": ["en", "fr", None][n % 3]} for n in range(30)]
    files = [write_rows(tmp_path / f"{part}.jsonl", rows[15 * part :][:15]) for part in range(2)]
    path = tokenize(files, keep=["n", "lang"]).path
    select(path, "few", "n < 4")
    select(path, "many", "lang <> '<b>fr' and lang = 'en' and n > 10", repeats="n // 10")
    return path


def page_of(path, tmp_path, **options):
    shardmill.info(path, html=tmp_path / "page.html", **options)
    return (tmp_path / "page.html").read_text()


def test_each_term_has_its_counts_and_some_rows_that_it_removes(path, tmp_path):
    page, lengths = page_of(path, tmp_path), list(map(len, stored(path)))
    assert re.findall("The funnel of (.*?)<", page) == ["few", "many"]
    assert not re.search("<[ib]>", page)
    funnel = page.partition("The funnel of many")[2].partition("</table>")[0]
    removed = [range(2, 30, 3), range(1, 30, 3), [0, 3, 6, 9], []]
    for section, rows in zip(funnel.split("<code>")[1:], removed, strict=True):
        assert re.findall(r"&minus;([\d,]+)", section) == [f"{len(rows)}", f"{sum(lengths[n] for n in rows):,}"]
        shown = set(map(int, re.findall(r"<i>row (\d+)", html.unescape(section))))
        assert len(shown & set(rows)) == len(shown) == min(len(rows), 3)
    assert re.findall(r'<strong>(.*?)</strong><td class="count">(\d+)', funnel) == [
        ("kept", "6"),
        ("with repeats", "9"),
    ]


def test_split_limits_the_facts_and_the_page_to_one_selection(path, tmp_path):
    rows, lengths = [12, 15, 18, 21, 21, 24, 24, 27, 27], list(map(len, stored(path)))
    found = shardmill.info(path, split="many")
    assert list(found.selections) == ["many"]
    assert found.attributes["n"]["distribution"]["counts"] == Counter(map(str, rows))
    assert found.attributes["lang"]["distribution"]["counts"] == {"'en'": 9}
    assert [(each["rows"], each["tokens"]) for each in found.sources] == [
        (1, lengths[12]),
        (8, sum(lengths[n] for n in rows[1:])),
    ]
    assert sum(found.histogram.values()) == 9
    assert "n > 10" in str(found).partition("funnel")[2]
    page = page_of(path, tmp_path, split="many")
    assert "funnel of few" not in page
    assert set(map(int, re.findall(r"&lt;i&gt;row (\d+)", page.partition("Some documents")[2]))) <= set(rows)
    with pytest.raises(DataError, match="no split 'none'"):
        shardmill.info(path, split="none")


def test_rows_that_an_attribute_does_not_cover_and_an_empty_split(tokenize, tmp_path):
    path = tokenize(["a", "b"], val_ratio=1e-9).path
    shardmill.annotate(path, percentile="length", **HERE)
    tokenize(write_texts(tmp_path / "more.jsonl", ["c d e f g"]), append=True, val_ratio=1e-9)
    select(path, "new", "length > 3")
    for split in ("new", "val"):
        assert shardmill.info(path, split=split).attributes["length_percentile"]["distribution"]["rows"] == 0
        assert "Some documents" in page_of(path, tmp_path, split=split)


def test_an_index_shows_the_images_that_are_removed_and_kept(tmp_path):
    path = shardmill.index(write_samples(tmp_path / "a.tar", range(8)), out=tmp_path / "index", **HERE).path
    shardmill.annotate(path, keep="json.uid", images=True, **HERE)
    select(path, "s", "uid > 'u1'")
    removed, _, kept = page_of(path, tmp_path, split="s").partition("Some images")
    assert [re.findall(r"<strong>00(\d),", part) for part in (removed, kept)] == [list("01"), list("234567")]
