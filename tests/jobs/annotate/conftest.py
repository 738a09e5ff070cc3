import pytest

from tests.helpers import write_rows


@pytest.fixture
def numbered(tokenize, texts, tmp_path):
    """Stores or appends some of `texts`, each with its number as the attribute `n`."""

    def store(numbers, **options):
        source = write_rows(tmp_path / f"{numbers[0]}.jsonl", [{"text": texts[n], "n": n} for n in numbers])
        return tokenize(source, keep="n", **options).path

    return store
