import pytest

import shardmill
from tests.helpers import HERE, write_rows, write_texts


@pytest.fixture(scope="session")
def tokens(tmp_path_factory, tiny, texts):
    """300 documents in about 15 shards."""
    folder = tmp_path_factory.mktemp("tokens")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: 3000)
        source = write_texts(folder / "a.jsonl", texts)
        return shardmill.tokenize(source, tokenizer=tiny, out=folder / "set", val_ratio=0, **HERE).path


@pytest.fixture(scope="session")
def examples(tmp_path_factory, tiny, texts):
    folder = tmp_path_factory.mktemp("examples")
    source = write_rows(folder / "a.jsonl", [{"prompt": text, "completion": text[::-1][:30]} for text in texts])
    return shardmill.sft(source, tokenizer=tiny, out=folder / "set", max_length=200, val_ratio=0, **HERE).path
