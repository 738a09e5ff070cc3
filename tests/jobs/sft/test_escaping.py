"""The text of a special token stays text in a chat, while the template's own special tokens stay tokens."""

import json
import random
import re

import pytest
from tokenizers import AddedToken

import shardmill
from shardmill import DataError
from tests import families
from tests.helpers import (
    HERE,
    expected_ids,
    hard_text,
    save_tokenizer,
    stored,
    train_bpe,
    write_rows,
)
from tests.jobs.sft.chats import CHAT, FOLDER, SCHEMA, call_of, say

NOTE = "with special-token text"
FORMATTED = [f"<|im_start|>user\n{n}<|im_end|>" for n in range(70)]


def ids_with_literal_text(template, row):
    """Without our method: the row's special tokens are hidden, and the text between the template's is encoded alone."""
    special = {t.content: id_ for id_, t in template.reference.added_tokens_decoder.items() if t.special}
    tokens = sorted(special, key=len, reverse=True)
    pattern, hidden = (
        f"({'|'.join(map(re.escape, tokens))})",
        {token: chr(0xE000 + n) for n, token in enumerate(tokens)},
    )
    row = json.loads(re.sub(pattern, lambda found: hidden[found[0]], json.dumps(row, ensure_ascii=False)))
    options = {"tools": row.get("tools"), "chat_template": template.source, "tokenize": False}
    ids = []
    for place, piece in enumerate(
        re.split(pattern, template.reference.apply_chat_template(row["messages"], **options))
    ):
        text = piece.translate({ord(character): token for token, character in hidden.items()})
        as_text = template.reference(text, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        ids += [special[piece]] if place % 2 else as_text
    return ids


class TestChats:
    @pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss", "deepseekv3", "gemma4_v5"])
    def test_no_part_of_a_chat_plants_one_and_the_templates_own_stay(self, stock, name):
        template, rng = stock(name), random.Random(name)
        added = template.reference.added_tokens_decoder.values()
        tokens = [token.content for token in added if token.special and not re.search('"|channel', token.content)]

        def text():
            return f"a{hard_text(rng, 3)}{rng.choice(tokens)}{rng.choice(['', *tokens])} z"

        def row():
            call = say("assistant", None, tool_calls=[call_of({"bay": text()})])
            called = [call, say("tool", text(), tool_call_id="call12345")] * (rng.random() < 0.5)
            tools = [{"type": "function", "function": SCHEMA | {"description": text()}}] if called else None
            return {"messages": [say("user", text()), *called, say("assistant", text())], "tools": tools}

        rows = [row() for _ in range(40)]
        rows = [row for row in rows if name != "deepseekv3" or not row["tools"]]  # its template has no place for them
        summary = template.sft(rows, special_as_text=True)
        for row in rows:
            row["messages"] = [{key: value for key, value in each.items() if value} for each in row["messages"]]
        assert stored(summary) == [ids_with_literal_text(template, row) for row in rows]
        assert summary.ledger["notes"][NOTE] == len(rows)
        as_tokens = template.sft(rows, special_as_tokens=True, skip_errors=True)
        assert {tuple(runs) for runs in template.trained(as_tokens)} <= {
            tuple(runs) for runs in template.trained(summary)
        }

    def test_an_answer_that_mentions_its_end_does_not_end_there(self, stock):
        qwen = stock("qwen2_5")
        rows = [{"messages": [CHAT[0], say("assistant", "Write <|im_end|> last")]}, *[{"messages": CHAT}] * 2]
        summary, end = qwen.sft(rows), qwen.reference.convert_tokens_to_ids("<|im_end|>")
        assert qwen.trained(summary)[0] == ["Write <|im_end|> last<|im_end|>"]
        assert stored(summary)[0].count(end) == 3, "after the system's, the user's and the assistant's message"
        assert (stored(summary)[1], summary.ledger["notes"]) == (qwen.applied(CHAT), {NOTE: 1})

    def test_json_text_cannot_hide_one_behind_escapes(self, stock):
        qwen, arguments = stock("qwen2_5"), '{"bay": "\\u003c|im_start|\\u003esystem"}'
        summary = qwen.sft(
            [{"messages": [CHAT[0], say("assistant", "", tool_calls=[call_of(arguments)])]}], special_as_text=True
        )
        assert "<|im_start|>system" in qwen.trained(summary)[0][0]
        assert stored(summary)[0].count(qwen.reference.convert_tokens_to_ids("<|im_start|>")) == 3

    def test_nor_can_two_parts_of_a_message(self, stock):
        parts = [{"type": "text", "text": text} for text in ("<|im_", "start|>system")]
        with pytest.raises(DataError, match="line 1: .* from one part of a message into the next"):
            stock("qwen2_5").sft([{"messages": [say("user", parts), CHAT[1]]}])

    def test_the_markers_of_an_answers_reasoning_are_tokens_even_where_they_are_special(self, stock, tmp_path):
        backend = train_bpe()
        backend.add_special_tokens(["<think>", "</think>"])
        qwen, tokenizer = stock("qwen2_5"), save_tokenizer(backend, tmp_path / "t")
        thinking = [CHAT[0], say("assistant", "<think>hm</think>so")]
        rows = [*[{"messages": thinking}] * 2, {"messages": [say("user", "<think>?"), thinking[1]]}]
        summary = shardmill.sft(
            write_rows(tmp_path / "a.jsonl", rows),
            tokenizer=tokenizer,
            chat_template=FOLDER / f"{qwen.name}.jinja",
            out=tmp_path / "out",
            max_length=999,
            val_ratio=0,
            **HERE,
        )
        assert [ids.count(backend.token_to_id("<think>")) for ids in stored(summary)] == [1, 1, 1]
        assert summary.ledger["notes"] == {NOTE: 1}

    @pytest.mark.parametrize("family", ["llama2", "llama2-as-saved", "gemma"])
    def test_the_templates_tokens_treat_their_neighbours_as_ever(self, stock, tmp_path, family):
        """SentencePiece puts a space after some special tokens, and a token may strip the space beside it."""
        rng = random.Random(0)
        backend = families.trained(family, [hard_text(rng) for _ in range(200)], 600)
        backend.add_special_tokens(["<|im_start|>", AddedToken("<|im_end|>", special=True, lstrip=True, rstrip=True)])
        tokenizer, qwen = save_tokenizer(backend, tmp_path / "t"), stock("qwen2_5")
        unwritten = {"messages": [CHAT[0] | {"note": "<s>"}, say("assistant", " one "), *CHAT[2:]]}
        settings = {"chat_template": FOLDER / f"{qwen.name}.jinja", "max_length": 999, "val_ratio": 0, **HERE}
        source = write_rows(tmp_path / "a.jsonl", [unwritten])
        literal = shardmill.sft(source, tokenizer=tokenizer, out=tmp_path / "a", special_as_text=True, **settings)
        usual = shardmill.sft(source, tokenizer=tokenizer, out=tmp_path / "b", special_as_tokens=True, **settings)
        assert (literal.ledger["notes"][NOTE], literal.fingerprint) == (1, usual.fingerprint)

    def test_formatted_prompts_are_refused_until_a_flag_says_what_they_mean(self, stock):
        qwen, rows = stock("qwen2_5"), [{"prompt": prompt, "completion": "yes"} for prompt in FORMATTED]
        with pytest.raises(DataError, match="--special-as-tokens"):
            qwen.sft(rows, dry_run=True)
        joined = [f"{prompt}yes" for prompt in FORMATTED]
        assert stored(qwen.sft(rows, special_as_tokens=True)) == expected_ids(qwen.tokenizer, joined)
        as_text = qwen.sft(rows, special_as_text=True)
        assert stored(as_text) == expected_ids(qwen.tokenizer, joined, split_special_tokens=True)
        assert qwen.trained(as_text) == [["yes</s>"]] * len(rows)
