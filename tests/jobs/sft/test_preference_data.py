"""Rows with a rejected or badly labelled answer are refused until the user says what to train."""

import json

import pytest

from shardmill import DataError
from tests.jobs.sft.chats import CHAT, FAILING, say

PREFERENCES = [
    json.loads((FAILING / "preference-pair.jsonl").read_text()),
    {"prompt": [say("user", "2+2?")], "chosen": [say("assistant", "Four.")], "rejected": [say("assistant", "Five.")]},
    {
        "prompt": "2+2?",
        **{
            side: [say("user", "2+2?"), say("assistant", text)]
            for side, text in (("chosen", "Four."), ("rejected", "Five."))
        },
    },
    {"prompt": "2+2?", "chosen": "Four.", "rejected": "Five."},
    {"instruction": "Add", "input": "2 2", "chosen": "Four.", "rejected": "Five."},
    {"messages": [say("user", "2+2?"), say("assistant", "Four.")], "rejected_response": "Five."},
    {"query": "2+2?", "response": "Four.", "rejected_response": "Five."},
    {
        "input": {"messages": [say("user", "2+2?")]},
        "preferred_output": [say("assistant", "Four.")],
        "non_preferred_output": [say("assistant", "Five.")],
    },
]


@pytest.mark.parametrize("row", PREFERENCES)
def test_preference_data_is_refused_with_flags_that_train_the_chosen_answer(stock, row):
    qwen = stock("qwen2_5")
    with pytest.raises(DataError, match="this is preference data") as refusal:
        qwen.sft([row, row])
    words = str(refusal.value).partition("pass ")[2].split()
    summary = qwen.sft(
        [row], **{flag[2:].replace("-", "_"): name for flag, name in zip(words[::2], words[1::2], strict=True)}
    )
    assert qwen.trained(summary)[0] in (["Four.<|im_end|>"], ["Four.</s>"])
    assert "Five" not in qwen.texts(summary)[0]
    assert "2" in qwen.texts(summary)[0]


def test_naming_only_the_prompt_of_preference_data_is_refused_too(stock):
    with pytest.raises(DataError, match="--completion-field chosen"):
        stock("qwen2_5").sft(FAILING / "preference-pair.jsonl", messages_field="conversations")


@pytest.mark.parametrize("field", ["label", "kto_tag"])
def test_labelled_data_is_refused_until_the_user_chooses(stock, field):
    qwen, rows = stock("qwen2_5"), [{"messages": CHAT[:2], field: True}, {"messages": CHAT[2:], field: False}]
    with pytest.raises(DataError, match=r"line 1: .* --labelled good[^\n]*$"):
        qwen.sft(rows)
    good = qwen.sft(rows, labelled="good")
    assert (qwen.trained(good), good.ledger["dropped"]) == ([["one<|im_end|>"]], {"labelled bad": 1})
    assert qwen.sft(rows, labelled="all").ledger["written"] == 2
