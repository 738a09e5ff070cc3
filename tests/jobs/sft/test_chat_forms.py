"""Rows that say the same in another way give the same example."""

import json

import pytest

from shardmill import DataError
from tests.helpers import stored
from tests.jobs.sft.chats import SCHEMA, TOOLS, call_of, say

ASK, ANSWER = say("user", "Tide?"), say("assistant", "High.")
CALLS = [call_of({"bay": bay}) | {"id": f"call{bay}0"} for bay in ("East", "West")]
RESULTS = [say("tool", f"{bay} is low", tool_call_id=f"call{bay}0") for bay in ("East", "West")]
ONE_CALL, TWO_CALLS = say("assistant", "", tool_calls=CALLS[:1]), say("assistant", "", tool_calls=CALLS)
REASONED = ANSWER | {"reasoning_content": "Moon", "thinking": "Moon"}
THINKING_ALOUD = say("assistant", "<think>\nMoon\n</think>\n\nHigh.")
UNDESCRIBED = {key: value for key, value in SCHEMA.items() if key != "description"}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


@pytest.mark.parametrize(
    ("name", "row", "meant"),
    [
        ("qwen3", {"prompt": json.dumps([ASK]), "completion": json.dumps([ANSWER])}, chat(ASK, ANSWER)),
        ("qwen3", {"prompt": json.dumps([ASK]), "completion": "High."}, chat(ASK, ANSWER)),
        ("qwen3", {"prompt": "Tide?", "completion": [ASK, ANSWER]}, chat(ASK, ANSWER)),
        (
            "qwen3",
            {"instruction": "Tide?", "context": "Bay", "response": "High."},
            chat(say("user", "Tide?\n\nBay"), ANSWER),
        ),
        ("qwen3", chat(ASK, say("assistant", None, refusal="High.")), chat(ASK, ANSWER)),
        ("gptoss", chat(ASK, THINKING_ALOUD), chat(ASK, REASONED)),
        ("qwen2_5", chat(ASK, THINKING_ALOUD), chat(ASK, THINKING_ALOUD)),
        (
            "gemma4",
            chat(ASK, ONE_CALL | {"content": "<think>Moon</think>"}, RESULTS[0], ANSWER),
            chat(ASK, ONE_CALL | {"reasoning": "Moon"}, RESULTS[0], ANSWER),
        ),
        ("qwen3", chat(ASK, THINKING_ALOUD | {"reasoning_content": ""}), chat(ASK, REASONED)),
        ("qwen3", chat(ASK, ANSWER | {"reasoning_content": "", "reasoning": "Moon"}), chat(ASK, REASONED)),
        *(
            (name, chat(ASK, ANSWER | {"tool_calls": []}), chat(ASK, ANSWER))
            for name in ("llama3_1", "gptoss", "deepseekv3")
        ),
        ("qwen3", chat(ASK, TWO_CALLS, *RESULTS[::-1], ANSWER), chat(ASK, TWO_CALLS, *RESULTS, ANSWER)),
        ("gemma4", chat(ASK, ONE_CALL, say("tool", "East is low"), ANSWER), chat(ASK, ONE_CALL, RESULTS[0], ANSWER)),
        (
            "gptoss",
            chat(
                ASK, ANSWER, tools=[{"name": "tide", "description": "Look it up", "input_schema": SCHEMA["parameters"]}]
            ),
            chat(ASK, ANSWER, tools=TOOLS),
        ),
        (
            "gptoss",
            chat(ASK, ANSWER, tools=[UNDESCRIBED]),
            chat(ASK, ANSWER, tools=[{"type": "function", "function": SCHEMA | {"description": ""}}]),
        ),
    ],
)
def test_the_ids_are_those_of_what_the_row_means(stock, name, row, meant):
    template = stock(name)
    assert stored(template.sft([row])) == [template.applied(meant["messages"], tools=meant.get("tools"))]


@pytest.mark.parametrize("name", ["qwen3_5_think", "nemotron_3_nano", "deepseekv3", "gptoss"])
def test_an_empty_result_leaves_the_same_text_trained(stock, name):
    template = stock(name)
    rows = [chat(ASK, ONE_CALL, RESULTS[0] | {"content": content}, ANSWER) for content in ("Low", "")]
    filled, empty = template.trained(template.sft(rows))
    assert filled == empty
    assert "High." in empty[-1]


def test_a_greeting_may_come_before_the_first_question(stock):
    template = stock("qwen3_5_think")
    [[greeting, answer]] = template.trained(
        template.sft([chat(say("system", "Be brief"), say("assistant", "Hi"), ASK, ANSWER)])
    )
    assert (greeting, answer.endswith("High.<|im_end|>")) == ("Hi<|im_end|>", True)


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("deepseek_r1_distill", chat(ASK, ONE_CALL | {"content": None}), "does not write this chat's tool calls"),
        ("gemma3", chat(ASK, ONE_CALL, RESULTS[0], ANSWER), "Use one that has tools"),
        *((name, chat(ASK, TWO_CALLS), "one tool call for each message") for name in ("gptoss", "llama3_1")),
        ("qwen3", chat(ASK, ANSWER, kto_tag=0), "labels this answer bad"),
    ],
)
def test_a_refusal_names_its_cause(stock, name, row, message):
    with pytest.raises(DataError, match=message):
        stock(name).sft([row])


def test_a_tools_parameters_that_the_template_leaves_out_are_a_loss(stock, tmp_path):
    template = stock("qwen3")
    (terse := tmp_path / "terse.jinja").write_text(
        template.source.replace("tool | tojson", "tool.function.name ~ tool.function.description")
    )
    with pytest.raises(DataError, match="--accept-loss tools"):
        template.sft([chat(ASK, ANSWER, tools=TOOLS)], chat_template=terse)
