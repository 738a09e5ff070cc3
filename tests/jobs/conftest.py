import pytest

from tests.helpers import write_rows
from tests.jobs.scored import text_of
from tests.small_stages import SMALL


@pytest.fixture
def small_stages(monkeypatch):
    """A partition has eight rows."""
    for name, value in (SMALL | {"shardmill.jobs.frame.shuffle.UNIT_RECORDS": 64}).items():
        monkeypatch.setattr(name, value)


@pytest.fixture
def rows(texts):
    return [
        {
            "text": text,
            "id": n,
            "score": None if n % 7 == 0 else n % 10 / 2,
            "meta": {"lang": ("en", "fr", "日本")[n % 3]},
        }
        for n, text in enumerate(texts[:90])
    ]


@pytest.fixture
def web(tokenize, rows, tmp_path, small_units):
    return tokenize(write_rows(tmp_path / "web.jsonl", rows), "web", keep=["id", "score", "meta.lang"]).path


@pytest.fixture
def store(tokenize, tmp_path):
    """Each row is its text's number, an ending for it, and a score."""

    def run(rows, out="out", **options):
        rows = [{"text": text_of(number, ending), "n": number, "score": score} for number, ending, score in rows]
        source = write_rows(tmp_path / f"in-{len(list(tmp_path.iterdir()))}.jsonl", rows)
        return tokenize(source, out, keep=["n", "score"], **options).path

    return run
