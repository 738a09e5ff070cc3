"""Every chat template that TRL ships, read from its installed package, against `apply_chat_template`."""

import contextlib
import re

import jinja2
import pytest

from shardmill import DataError
from tests.helpers import stored
from tests.jobs.sft.chats import FOLDER, TOOLS, call_of, say

NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# What stops generation, by each family's published settings. The first pattern that begins a template's name counts.
ENDS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": "<｜end▁of▁sentence｜>",
    **dict.fromkeys(["gemma4", "diffusion_gemma"], "<turn|>"),
    "gemma": "<end_of_turn>",
    "glm": "<|user|>",
    "olmo3_instruct.*training": "<|im_end|>",
    "gptoss": ("<|end|>", "<|return|>"),
    **dict.fromkeys(["idefics", "smolvlm"], "<end_of_utterance>"),
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "mistral": "</s>",
    "muse": "<|eot|>",
    "olmo": ("<|im_end|>", "</s>"),
    **dict.fromkeys(["phi3", "phi4_mini"], "<|end|>"),
    "": "<|im_end|>",
}
CALL_ENDS = ("<|call|>", "<|observation|>", "<|tool_response>", "<|eom_id|>", "<｜tool▁call▁end｜>")
# A model writes these itself, between the generation prompt and its answer.
SCAFFOLD = re.compile(
    r"\s|</?think>|<\|channel\|>final|to=user|<\|message\|>|<\|content_text\|>|<\|end_message\|>|<\|END_RESPONSE\|>"
    r"|<\|channel>thought|<channel\|>"
)
PLAIN = [say("user", "Question1"), say("assistant", "Answer1"), say("user", "Question2"), say("assistant", "Answer2")]
FOR_IMAGES = ("idefics", "llava", "smolvlm")


def ends_of(name):
    ends = next(ends for family, ends in ENDS.items() if re.match(family, name))
    return (ends, ends) if isinstance(ends, str) else ends


def as_it_wants(template, messages):
    if not template.name.startswith(FOR_IMAGES):
        return messages
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]


def closed(template, ids):
    """GLM's own templates write nothing after the last answer."""
    is_left_open = template.name.startswith("glm") and "training" not in template.name
    return ids + [template.reference.convert_tokens_to_ids("<|user|>")] * is_left_open


def calling(arguments):
    result = say("tool", "Result", tool_call_id="call12345", name="tide")
    return [say("user", "Question1"), say("assistant", "", tool_calls=[call_of(arguments)]), result, PLAIN[3]]


def rightly_called(template):
    """The ids that transformers gives, with arguments and empty content in the form that the template takes."""
    forms = [calling(arguments) for arguments in ({"bay": "East"}, '{"bay": "East"}')]
    forms += [[{key: value for key, value in message.items() if value} for message in form] for form in forms]
    for messages in forms:
        with contextlib.suppress(TypeError, KeyError, jinja2.TemplateError):
            text = template.decode(ids := template.applied(as_it_wants(template, messages), tools=TOOLS))
            if "East" in text and "Result" in text and "{'bay'" not in text:
                return ids
    return None


def test_there_are_templates_to_test():
    assert {"glm4moe", "nemotron_3_nano", "gptoss", "qwen3"} < set(NAMES)
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_the_answers_are_trained_with_the_token_that_ends_them(stock, name):
    template, thinking = stock(name), [*PLAIN[:3], PLAIN[3] | {"reasoning_content": "Thought"}]
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in PLAIN]
    rows = [{"messages": messages} for messages in (PLAIN, PLAIN[2:], in_parts, thinking)]
    rows += [{"messages": calling(arguments), "tools": TOOLS} for arguments in ({"bay": "East"}, '{"bay": "East"}')]
    if name.startswith("llava"):  # it is for images, and nothing in it ends an answer
        with pytest.raises(DataError, match="is refused"):
            template.sft(rows)
        return
    summary = template.sft(rows, skip_errors=True, engine="reference", accept_loss=["tools", "reasoning"])
    ids, trained, (middle, last) = stored(summary), template.trained(summary), ends_of(name)

    assert ids[:3] == [
        closed(template, template.applied(as_it_wants(template, chat))) for chat in (PLAIN, PLAIN[2:], PLAIN)
    ]
    both = [f"Answer1{middle}", f"Answer2{last}"]
    assert [[SCAFFOLD.sub("", text) for text in own] for own in trained[:3]] == [both, both[1:], both]

    prompt = template.decode(template.applied(as_it_wants(template, PLAIN[2:3]), add_generation_prompt=True))
    untrained = template.decode(ids[1]).rpartition(trained[1][0])[0]
    assert len(untrained.rstrip()) >= len(prompt.rstrip()) or not template.decode(ids[1]).startswith(prompt)

    thought_is_written = "Thought" in template.decode(ids[3])
    assert ("Thought" in trained[3][-1]) == thought_is_written
    assert ("with reasoning that the template drops" in summary.ledger["notes"]) != thought_is_written

    if not (wanted := rightly_called(template)):  # then it must not lose the call in silence
        assert [re.search(r"line (\d)", loss)[1] for loss in summary.losses] == ["5", "6"]
        return
    assert ids[4:] == [closed(template, wanted)] * 2
    called, answered = trained[4]
    assert "East" in called
    assert called.endswith((middle, *CALL_ENDS))
    assert "Result" not in called
    assert "Question1" not in called
    assert SCAFFOLD.sub("", answered) == f"Answer2{last}"
