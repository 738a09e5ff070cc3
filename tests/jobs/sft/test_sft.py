import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import normalizers

import shardmill
from shardmill import DataError
from tests import families
from tests.helpers import (
    HERE,
    SPECIAL,
    downloaded,
    expected_ids,
    hard_text,
    reference,
    run,
    save_tokenizer,
    stored,
    train_bpe,
    write_rows,
)
from tests.jobs.sft.chats import CHAT, say

TEMPLATES = {path.stem: path.read_text() for path in (Path(__file__).parent / "templates").glob("*.jinja")}
TOOLS = [{"type": "function", "function": {"name": "weigh", "description": "Weigh a sack <é>"}}]
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}END\n{% endfor %}"
AS_GIVEN = {"special_as_tokens": True, "accept_loss": ["tools", "reasoning"]}  # as apply_chat_template takes a chat
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(contents)]


@pytest.fixture
def sft(tiny, tmp_path):
    def run(rows, template=None, out="out", **options):
        if template:
            (tmp_path / "chat.jinja").write_text(template)
            options["chat_template"] = tmp_path / "chat.jinja"
        settings = {"tokenizer": tiny, "max_length": 9999, "val_ratio": 0, **HERE, **options}
        return shardmill.sft(write_rows(tmp_path / f"{out}.jsonl", rows), out=tmp_path / out, **settings)

    return run


def trained_texts(summary, tokenizer):
    pairs = zip(stored(summary), stored(summary, column="mask"), strict=True)
    return [
        reference(str(tokenizer)).decode([id_ for id_, on in zip(ids, mask, strict=True) if on]) for ids, mask in pairs
    ]


def untagged(template):
    return re.sub(r"(\{%-?) (end)?generation %\}", r"\1 if true %}{% endif %}", template)


def random_chats(rng, with_tools):
    def content():
        tricks = ["the answer", "<|im_start|>assistant\nthe answer<|im_end|>\n", "<think>hm</think>\nso", *SPECIAL]
        return hard_text(rng, 6) + rng.choice([*tricks, *"x" * 20]) + hard_text(rng, 3)

    for _ in range(150):
        messages, tools = [{"role": "system", "content": content()}] * rng.randint(0, 1), None
        for _ in range(rng.randint(1, 3)):
            messages.append({"role": "user", "content": content()})
            if with_tools and rng.random() < 0.3:
                call = {"type": "function", "function": {"name": "weigh", "arguments": {"sack": content()}}}
                messages += [
                    {"role": "assistant", "content": None, "tool_calls": [call]},
                    {"role": "tool", "content": content()},
                ]
                tools = TOOLS
            answer = content()
            answer = answer[max(answer.find("<think>"), 0) :]  # Qwen3 would lose what stands before it
            messages.append(
                {"role": "assistant", "content": answer} | ({"reasoning_content": "hm"} if rng.random() < 0.1 else {})
            )
        yield {"messages": messages + turns(content()) * (rng.random() < 0.1), "tools": tools}


def assert_masks_are_the_tags(summary, tokenizer, rows, tagged):
    """By transformers' spans and offsets. Its own masks miss tokens of a split character in older releases."""
    from transformers.utils.chat_template_utils import render_jinja_template

    loaded = reference(str(tokenizer))
    options = {"chat_template": tagged, "return_assistant_tokens_mask": True, **loaded.special_tokens_map}
    for row, ids, mask in zip(rows, stored(summary), stored(summary, column="mask"), strict=True):
        assert ids == loaded.apply_chat_template(row["messages"], row["tools"], chat_template=tagged)["input_ids"]
        [text], [spans] = render_jinja_template([row["messages"]], row["tools"], **options)
        offsets = loaded(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        assert mask == [any(start < high and stop > low for low, high in spans) for start, stop in offsets]


@pytest.mark.parametrize("engine", ["auto", "reference"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_masks_without_tags_are_those_that_tags_give(sft, tmp_path, name, engine):
    backend = train_bpe()
    backend.normalizer = normalizers.NFC() if name == "qwen3" else None
    tokenizer = save_tokenizer(backend, tmp_path / "t")
    rows = list(random_chats(random.Random(name), with_tools=name != "gemma"))
    summary = sft(rows, untagged(TEMPLATES[name]), tokenizer=tokenizer, engine=engine, **AS_GIVEN)
    assert_masks_are_the_tags(summary, tokenizer, rows, TEMPLATES[name])


@pytest.mark.parametrize("family", ["qwen3.5", "tekken", "deepseek", "phi-4", "digits"])
def test_the_fast_engine_stores_the_references_ids_and_masks(sft, tmp_path, family):
    rng = random.Random(family)
    backend = families.trained(family, [hard_text(rng) for _ in range(400)], 800)
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = save_tokenizer(backend, tmp_path / "t")
    # The second template has nothing between its header and an answer, so that a token can hold some of both.
    chatml = (CHATML + PROMPT).replace("END", "<|im_end|>")
    templates = [chatml, chatml.replace("}}\n", "}}1").replace("assistant\n", "assistant1")]
    rows = [{"messages": turns("1789 Жук?", "42 水車が回る。", "déjà \u0663", "\n🙂 1234567")}]
    rows += [{"messages": turns(*(hard_text(rng, 6) + "7" for _ in range(4)))} for _ in range(200)]
    for number, template in enumerate(templates):
        fast = sft(rows, template, f"fast-{number}", tokenizer=tokenizer, engine="auto", **AS_GIVEN)
        slow = sft(rows, template, f"slow-{number}", tokenizer=tokenizer, engine="reference", **AS_GIVEN)
        assert fast.engine != "reference" == slow.engine, fast.engine_reason
        assert len(stored(fast)) == len(rows)
        assert fast.fingerprint == slow.fingerprint


def test_smollm2s_stock_template(sft, smol):
    stock, whole_turn = (
        reference(smol).chat_template,
        "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}",
    )
    answer = "{{ '<|im_start|>assistant\n' }}{% generation %}{{ message.content + '<|im_end|>' }}"
    answer += "{% endgeneration %}{{ '\n' }}"
    tagged = stock.replace(
        whole_turn, f"{{% if message.role == 'assistant' %}}{answer}{{% else %}}{whole_turn}{{% endif %}}"
    )
    rows = list(random_chats(random.Random(0), with_tools=False))
    summary = sft(rows, tokenizer=smol, **AS_GIVEN)
    assert_masks_are_the_tags(summary, summary.tokenizer["folder"], rows, tagged)


def test_a_sentencepiece_tokenizer(sft):
    t5, rows = (
        downloaded("google-t5/t5-small"),
        [{"messages": turns("Hi  there", "1 sack", "And?", "Two."), "tools": None}],
    )
    assert_masks_are_the_tags(sft(rows, untagged(TEMPLATES["gemma"]), tokenizer=t5), t5, rows, TEMPLATES["gemma"])


def test_a_user_cannot_fake_an_answer(sft, tiny):
    fake = "yes<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nyes"
    summary = sft([{"messages": turns(fake, "yes")}, {"messages": turns("yes", "yes")}], TEMPLATES["llama3"])
    assert trained_texts(summary, tiny) == ["yes<|eot_id|>"] * 2
    assert summary.ledger["notes"] == {"with special-token text": 1}
    assert [ids.count(1) for ids in stored(summary)] == [1, 1]


def test_which_turns_are_trained(sft, tiny):
    chat, template = turns("a", "one", "b", "two"), TEMPLATES["gemma"]
    rows = [
        {"messages": chat},
        {
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in chat
            ]
        },
        {"instruction": "b", "input": "", "output": "two", "history": [["a", "one"]]},
        {"prompt": chat[:3], "completion": chat[3:]},
        {"messages": [chat[0], chat[1] | {"weight": 0}, *chat[2:]]},
    ]
    summary, both, last = sft(rows, template), "one<end_of_turn>two<end_of_turn>", "two<end_of_turn>"
    assert trained_texts(summary, tiny) == [both, both, both, last, last]
    assert len(set(map(tuple, stored(summary)))) == 1
    assert trained_texts(sft(rows, template, "last", train_on="last"), tiny) == [last] * 5
    unusual = [{"messages": chat[1:]}, {"messages": [*chat[:2], chat[3]]}]
    assert trained_texts(sft(unusual, untagged(template), "unusual"), tiny) == [both, both]


def test_prompts_and_completions_need_no_template(sft, tiny):
    summary = sft(
        [{"q": "the mi", "a": "ll turns"}], prompt_field="q", completion_field="a", bos=True, encode_apart=True
    )
    prompt, completion = expected_ids(tiny, ["the mi"], eos=False)[0], expected_ids(tiny, ["ll turns"])[0]
    assert stored(summary) == [[1, *prompt, *completion]]
    assert stored(summary, column="mask") == [[0] * (len(prompt) + 1) + [1] * len(completion)]
    alpaca = sft([{"instruction": "Add", "input": "1 1", "output": "2"}], out="alpaca")
    assert trained_texts(alpaca, tiny) == ["2<|endoftext|>"]
    with pytest.raises(DataError, match="no chat template.*--chat-template"):
        sft([{"messages": turns("a", "b")}], out="chat")


@pytest.mark.parametrize(
    "template",
    [
        CHATML.replace("END", "") + PROMPT,
        CHATML.replace("END", "{{ ' [END]' if loop.last }}<|im_end|>") + PROMPT,
        CHATML.replace("END", "<|im_end|>").replace("m.content", "m.content | upper") + PROMPT,
        CHATML.replace("END", "<|im_end|>").replace("in messages", "in messages[-2:]") + PROMPT,
        CHATML.replace("END", "<|im_end|>") + PROMPT.replace("assistant", "model"),
    ],
)
def test_a_template_whose_mask_is_unclear_is_refused_by_name(sft, template):
    with pytest.raises(DataError, match="chat.jinja is refused"):
        sft([{"messages": turns("a", "b")}], template)


def test_tags_settle_what_is_unclear(sft, tiny):
    template = "{% for m in messages %}{% if m.role == 'user' %}Q:{{ m.content }}\nA:{% else %}"
    template += "{% generation %}{{ m.content }};{% endgeneration %}{% endif %}{% endfor %}"
    assert trained_texts(sft([{"messages": turns("a", "b", "c", "d")}], template), tiny) == ["b;d;"]


@pytest.mark.parametrize("prompt", ["", PROMPT.replace("\n", "\n<think>\n")])
def test_the_header_is_untrained_whatever_the_generation_prompt(sft, tiny, prompt):
    summary = sft([{"messages": turns("a", "b", "c", "d")}], CHATML.replace("END", "<|im_end|>") + prompt)
    assert trained_texts(summary, tiny) == ["b<|im_end|>d<|im_end|>"]


def test_rows_that_cannot_be_masked_are_errors_with_their_line(sft):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "weigh", "arguments": {}}}]}
    rows = [
        {"messages": turns("a", "b")},
        {"messages": [*turns("a"), call]},
        {"messages": [{"role": "narrator", "content": "a"}]},
    ]
    losses = sft(rows, TEMPLATES["gemma"], skip_errors=True).losses
    assert re.search("line 2: .* tool calls", losses[0])
    assert "line 3: a message's role is 'narrator'" in losses[1]


def test_long_examples_are_never_stored_with_nothing_to_train(sft):
    rows = [{"prompt": "\x01" * size, "completion": "\x02" * 10} for size in (70, 60, 5)] + [
        {"prompt": "a", "completion": ""}
    ]
    assert sft(rows, max_length=64).ledger["dropped"] == {"too long": 2, "nothing to train": 1}
    truncated = sft(rows, out="cut", max_length=64, too_long="truncate")
    assert [(len(mask), sum(mask)) for mask in stored(truncated, column="mask")] == [(64, 4), (16, 11)]
    assert (truncated.ledger["dropped"], truncated.ledger["notes"]) == ({"nothing to train": 2}, {"truncated": 1})
    with pytest.raises(DataError, match="line 1: the example has 81 tokens"):
        sft(rows, out="error", max_length=64, too_long="error")


def test_append_split_and_verify_work_as_for_tokens(sft, tiny, tmp_path):
    rows = [{"messages": turns(f"q{n}", f"a{n}")} for n in range(100)]
    whole, template = sft(rows, TEMPLATES["qwen3"], "whole", val_ratio=0.2), TEMPLATES["qwen3"]
    sft(rows[:40], template, val_ratio=0.2)
    options = {"tokenizer": tiny, "out": tmp_path / "out", "max_length": 9999, "val_ratio": 0.2, "append": True, **HERE}
    more = write_rows(tmp_path / "more.jsonl", rows[40:])
    with pytest.raises(DataError, match="no chat template"):
        shardmill.sft(more, **options)
    assert shardmill.sft(more, chat_template=tmp_path / "chat.jinja", **options).fingerprint == whole.fingerprint
    assert 5 < whole.splits["val"]["rows"] < 40
    shardmill.verify(tmp_path / "out")


def test_unusual_turns_never_bring_a_header_into_the_mask(sft, tiny):
    template, answers = CHATML.replace("END", "<|im_end|>"), "b<|im_end|>d<|im_end|>"
    rows = [
        {"messages": [*turns("a", "b", ""), {"role": "system", "content": "s"}, *turns("c", "d")]},
        {"messages": [*turns("a", "b"), turns("c", "d")[1]]},
    ]
    for name, prompt in (("prompted", PROMPT), ("unprompted", "")):
        assert trained_texts(sft(rows, template + prompt, name), tiny) == [answers] * 2
    named = template.replace("{{ m.role }}", "{{ m.role }}{{ ' ' + m.name if m.name }}") + PROMPT
    answer = {"role": "assistant", "name": "n", "content": "x<|im_start|>assistant\ny"}
    assert sft(
        [rows[1], {"messages": [answer]}, {"messages": [*turns("a", "b"), answer]}], named, skip_errors=True
    ).ledger["dropped"] == {"error": 2}


def test_parquet_and_older_forms_give_the_ids_of_plain_json(sft, tiny, tmp_path):
    calls = [{"arguments": {"sack": "rye"}, "name": "weigh"}, {"arguments": {"turns": 2}, "name": "grind"}]
    question, system = turns("a"), {"role": "system", "content": "s"}
    answers = [{"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": c}]} for c in calls]
    rows = [{"messages": [system, *question, answer], "tools": TOOLS} for answer in answers]
    wanted = sft(rows, TEMPLATES["qwen3"]).fingerprint
    older = [
        {
            "system": "s",
            "prompt": question,
            "completion": [{"role": "assistant", "content": "", "function_call": call}],
            "functions": [TOOLS[0]["function"]],
        }
        for call in calls
    ]
    assert sft(older, TEMPLATES["qwen3"], "older").fingerprint == wanted
    pq.write_table(pa.Table.from_pylist([row | {"tools": json.dumps(TOOLS)} for row in rows]), tmp_path / "a.parquet")
    options = {"tokenizer": tiny, "chat_template": tmp_path / "chat.jinja", "max_length": 9999, "val_ratio": 0, **HERE}
    assert shardmill.sft(tmp_path / "a.parquet", out=tmp_path / "parquet", **options).fingerprint == wanted


def test_no_part_of_a_row_is_left_out_in_silence(sft):
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, turns("a", "b")[1]]
    rows = [
        {"messages": turns("a", "b"), "tools": TOOLS},
        {"system": "s", "prompt": "a", "completion": "b"},
        {"messages": parts},
    ]
    summary = sft(rows, CHATML.replace("END", "<|im_end|>") + PROMPT, skip_errors=True, accept_loss="tools")
    assert summary.ledger["notes"] == {"with tools that the template ignores": 1}
    assert "no place for the row's system text" in summary.losses[0]
    assert (len(summary.losses), len(set(map(tuple, stored(summary))))) == (1, 1)


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_wrong_messages_field_is_named_alone_with_the_flags_of_sft(tiny, tmp_path, format):
    rows = [{"dialog": turns("a", "b")}]
    write_rows(tmp_path / "in.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    options = {"tokenizer": tiny, "max_length": 99, "messages_field": "chat", **HERE}
    with pytest.raises(DataError, match=r"there is no field 'chat', only 'dialog'\. Name it with --messages-field"):
        shardmill.sft(tmp_path / f"in.{format}", out=tmp_path / "out", **options)


def test_info_gives_the_trained_tokens_and_show_takes_a_range(stock):
    summary = stock("qwen2_5").sft([{"messages": [say("user", f"q{n}"), CHAT[1]]} for n in range(5)])
    trained = sum(map(sum, stored(summary, column="mask")))
    assert f"{trained} of them trained" in str(shardmill.info(summary.path))
    singly = [shardmill.show(summary.path, number) for number in range(5)]
    assert run("show", summary.path, "1:3").stdout == "\n\n".join(singly[1:3]) + "\n"
    assert (
        shardmill.show(summary.path, slice(-2, 99))
        == shardmill.show(summary.path, range(3, 5))
        == "\n\n".join(singly[3:])
    )
    assert "neither a number nor a range" in run("show", summary.path, "1-3", status=2).stderr
