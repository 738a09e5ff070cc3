"""Reasoning that a template drops, and training each answer in an example of its own."""

import pytest

import shardmill
from shardmill import DataError
from tests.helpers import stored
from tests.jobs.sft.chats import CHAT, FAILING, call_of, say

DROPPED, EARLIER = "with reasoning that the template drops", "with reasoning that the template drops from earlier turns"


class TestReasoning:
    THINKING = tuple(m | {"reasoning_content": f"Thought{n}"} if n % 2 else m for n, m in enumerate(CHAT))
    INLINE = tuple(
        m | {"content": f"<think>\nThought{n}\n</think>\n\n{m['content']}"} if n % 2 else m for n, m in enumerate(CHAT)
    )

    @pytest.mark.parametrize(
        ("name", "rows"), [("qwen2_5", FAILING / "reasoning.jsonl"), ("deepseek_r1_distill", [{"messages": INLINE}])]
    )
    def test_a_template_that_never_writes_it_is_refused(self, stock, name, rows):
        template = stock(name)
        with pytest.raises(DataError, match="line 1: .* reasoning of a trained answer.* --accept-loss reasoning"):
            template.sft(rows)
        assert template.sft(rows, accept_loss="reasoning").ledger["notes"] == {DROPPED: 1}

    def test_that_of_an_untrained_answer_may_go_as_it_does_at_inference(self, stock):
        qwen, chat = stock("qwen3"), list(self.THINKING)
        for summary in (
            qwen.sft([{"messages": chat}], train_on="last"),
            qwen.sft([{"prompt": chat[:3], "completion": chat[3:]}]),
        ):
            assert stored(summary) == [qwen.applied(chat)]
            assert summary.ledger["notes"] == {"with reasoning that the template drops from an untrained answer": 1}

    def test_a_chat_that_loses_none_stays_one_example(self, stock):
        qwen, chats = stock("qwen3"), [CHAT, [*CHAT[:3], self.THINKING[3]]]
        assert stored(qwen.sft([{"messages": chat} for chat in chats])) == list(map(qwen.applied, chats))

    def test_text_beside_a_call_that_only_the_last_turn_keeps_is_trained_too(self, stock):
        gptoss = stock("gptoss")
        chat = [CHAT[0], say("assistant", "Wait", tool_calls=[call_of({})]), say("tool", "1"), CHAT[3]]
        [[call], [answer]] = gptoss.trained(gptoss.sft([{"messages": chat}]))
        assert "Wait" in call
        assert "two" in answer

    @pytest.mark.parametrize("chat", [THINKING, INLINE])
    @pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4moe"])
    def test_it_is_trained_turn_by_turn_as_the_model_would_see_it(self, stock, name, chat):
        template = stock(name)
        whole = template.sft([{"messages": chat}], accept_loss="reasoning")
        assert (len(stored(whole)), whole.ledger["notes"][EARLIER]) == (1, 1)
        each = template.sft([{"messages": chat}])
        assert each.fingerprint == template.sft([{"messages": chat}], train_on="each").fingerprint
        end = [template.reference.convert_tokens_to_ids("<|user|>")] * (name == "glm4moe")
        assert stored(each) == [template.applied(list(chat[:stop])) + end for stop in (2, 4)]
        assert not {DROPPED, EARLIER} & each.ledger["notes"].keys()
        for ids, [trained], stop in zip(stored(each), template.trained(each), (1, 3), strict=True):
            prompt = template.decode(template.applied(list(chat[:stop]), add_generation_prompt=True))
            assert template.decode(ids).startswith(prompt + trained)
            assert f"Thought{stop}" in trained

    def test_a_chats_examples_share_a_split_and_the_ledger_balances(self, stock, small_units):
        def chat(n):
            turns = [
                say("user", f"<{n}>"),
                *CHAT[1:],
                say("user", "c"),
                say("assistant", "long " * 99 if n % 2 else "!"),
            ]
            return {"messages": [turns[0], turns[1] | {"weight": n % 3 > 0}, *turns[2:]]}

        qwen, rows = stock("qwen2_5"), [*map(chat, range(60)), {"messages": 7}]
        summary = qwen.sft(rows, train_on="each", val_ratio=0.5, max_length=200, skip_errors=True)
        train, val = (
            {text.split("<|im_start|>user\n")[1] for text in qwen.texts(summary, split)} for split in ("train", "val")
        )
        assert train
        assert val
        assert not train & val
        assert (summary.ledger["read"], summary.ledger["written"]) == (161, 130)
        assert summary.ledger["dropped"] == {"error": 1, "too long": 30}
        assert "line 61" in summary.losses[0]
        shardmill.verify(summary.path, quiet=True)
        limited = qwen.sft(rows, train_on="each", max_samples=4)
        assert [text.count("assistant\n") for text in qwen.texts(limited)] == [2, 3, 1, 2]
        assert "line 2" in shardmill.show(limited.path, 3)

    def test_an_answer_that_opens_it_where_the_prompt_does(self, stock):
        olmo = stock("olmo3_think")
        rows = [{"messages": CHAT[:2]}, {"messages": [CHAT[0], say("assistant", "<think>hm</think>so")]}]
        assert olmo.trained(olmo.sft(rows)) == [["one</s>"], ["hm</think>so</s>"]]
