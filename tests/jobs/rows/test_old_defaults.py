"""An append to a dataset of version 2, with the command that made it, makes rows as that release did.

The stored tokenizer adds BOS, splits digits in its file alone, and has a template without tools or reasoning.
"""

import shutil

import pytest

import shardmill
from shardmill import DataError
from tests.helpers import HERE, ROOT, stored, write_rows, write_texts
from tests.jobs.sft.chats import say

CHAT = [say("user", "a"), say("assistant", "b", reasoning_content="hm")]
OLD_FLAGS = {"bos": False, "special_as_tokens": True, "tokenizer_as_saved": False}
# The stored rows. A file must hold them several times to count as another source.
EXAMPLES = [{"prompt": "12 ", "completion": "rye"}, {"messages": CHAT, "tools": [{"name": "t"}]}]


def opened(kind, tmp_path):
    path = shutil.copytree(ROOT / "tests/stored/v2/old-defaults" / kind, tmp_path / kind)
    return path, {"tokenizer": shardmill.info(path).tokenizer["folder"], "val_ratio": 0, **HERE}


def test_documents(tmp_path):
    path, options = opened("tokens", tmp_path)
    [old], source = stored(path), write_texts(tmp_path / "more.jsonl", ["12<|im_start|>"] * 2)
    assert stored(shardmill.tokenize(source, out=path, append=True, **options)) == [old] * 3
    assert shardmill.tokenize(source, out=path, append=True, **options).status == "unchanged"
    assert stored(shardmill.tokenize(source, out=tmp_path / "by flags", **options, **OLD_FLAGS)) == [old] * 2
    [new, _] = stored(shardmill.tokenize(source, out=tmp_path / "new", special_as_text=True, **options))
    assert (new[:3], 2 in new, old) == ([1, 20, 21], False, [260, 2, 0])


def test_examples(tmp_path):
    path, options = opened("sft", tmp_path)
    options |= {"max_length": 99}
    old, source = stored(path), write_rows(tmp_path / "more.jsonl", EXAMPLES * 2)
    expected = old
    for copies in (2, 3):  # a file that began with an earlier one's rows would be refused
        more = write_rows(tmp_path / f"{copies}.jsonl", EXAMPLES[:1] * copies + EXAMPLES[1:])
        expected = expected + old[:1] * copies + old[1:]
        assert stored(shardmill.sft(more, out=path, append=True, **options)) == expected
    flags = OLD_FLAGS | {"encode_apart": True, "accept_loss": ["tools", "reasoning"]}
    assert stored(shardmill.sft(source, out=tmp_path / "by flags", **options, **flags)) == old * 2
    with pytest.raises(DataError, match="line 2: the template does not write"):
        shardmill.sft(source, out=tmp_path / "new", **options)
    with pytest.raises(DataError, match="--labelled good"):  # its ledger does not tell what its labels were
        shardmill.sft(
            write_rows(tmp_path / "bad.jsonl", [{"messages": CHAT, "label": 0}]), out=path, append=True, **options
        )
