import pytest

from tests.helpers import write_rows


@pytest.fixture
def small_blocks(monkeypatch):
    """A unit of the search has 512 tokens, in several blocks, and runs are combined."""
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.UNIT_RECORDS", 256)
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.MOST_RUNS", 8)
    monkeypatch.setattr("shardmill.jobs.frame.shuffle.RUNS_COMBINED", 4)
    monkeypatch.setattr("shardmill.jobs.spans.search.BLOCK_TOKENS", 150)


@pytest.fixture
def scored(tokenize, tmp_path):
    """Stores texts with a score each, which is 1 unless it is given."""

    def run(texts, scores=None, out="out", **options):
        rows = [{"text": text, "score": score} for text, score in zip(texts, scores or [1] * len(texts), strict=True)]
        source = write_rows(tmp_path / f"in-{len(list(tmp_path.iterdir()))}.jsonl", rows)
        return tokenize(source, out, keep="score", **options).path

    return run
