"""Finding the chat, or the prompt and completion, among a row's fields.

Each fine-tuning tool has its own dataset format, or *dialect*: OpenAI, ShareGPT, Alpaca, ms-swift, Axolotl and TRL. The
names of a row's fields tell which one it is in. Each field is either used or counted in the ledger, and a row that
could be trained wrongly, such as preference data, is refused.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shardmill.base.arrays import Lazy
from shardmill.jobs.inputs.rows import (
    MISSING,
    Rejected,
    Unreadable,
    as_text,
    find_field,
    no_such_field,
    normalized_name,
)
from shardmill.jobs.options import Labelled
from shardmill.jobs.sft import ledger_notes
from shardmill.jobs.sft.conversation import Chat, Json, Pair, Turn
from shardmill.jobs.sft.template import check_arguments
from shardmill.jobs.sft.turns import (
    MEDIA_FIELDS,
    as_function,
    as_json_list,
    as_object,
    from_json,
    is_plain,
    messages_in,
    normalize_messages,
    parse_turn,
)

FIELD_FLAGS = "--messages-field, or --prompt-field and --completion-field"
_MESSAGES = ("messages", "conversations", "conversation")
_REQUESTS = ("instruction", "query")  # each becomes a user's message, where a `prompt` stays bare text
_ANSWERS = ("completion", "output", "response")
_INPUTS = ("input", "context")  # Alpaca's and Dolly's
_SYSTEM = ("system", "system_prompt")
_CONTEXT = (*_SYSTEM, "tools", "functions", "chat_template_kwargs")
_CHOSEN = ("chosen", "chosen_response", "preferred_output")
_REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
LABELS = ("label", "kto_tag")
_MEDIA_FIELDS = frozenset(MEDIA_FIELDS)
_SCHEMA_KEYS = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's and MCP's
_LABELLED_BAD = Rejected("labelled bad")
_TRUTH = {"true": True, "false": False}  # as a CSV file has it
# Labels that may be verdicts on the answer, or may be classes.
_VERDICTS = {"1": True, "1.0": True, "good": True, "0": False, "0.0": False, "-1": False, "-1.0": False, "bad": False}


@dataclass
class ParsedRow:
    """The chat or pair that a row holds, with the ledger's notes on that row."""

    example: Chat | Pair
    content: Json  # what the row's hash is taken of
    notes: set[str] = field(default_factory=set)


class _Fields:
    """A row's fields by normalized name, with a record of which are still unused."""

    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row
        self.unused = {normalized_name(name): name for name, value in row.items() if value is not None}
        self._names = set(self.unused)

    def peek(self, name: str) -> Any:
        """A field's value, or None, without counting it as used."""
        if "." not in name and normalized_name(name) not in self._names:
            return None
        value = find_field(self.row, name)
        return None if value is MISSING else as_text(value)

    def first_of(self, names: tuple[str, ...]) -> str | None:
        """The first of these lower-case names that the row has a value for."""
        return None if self._names.isdisjoint(names) else next(name for name in names if name in self._names)

    def take(self, name: str | None) -> Any:
        """A field's value, or None. The field then counts as used."""
        if name is None or (value := self.peek(name)) is None:
            return None
        self.unused.pop(normalized_name(name), None)
        self.unused.pop(normalized_name(name).partition(".")[0], None)
        return value


@dataclass(frozen=True, kw_only=True)
class Dialects(Lazy):
    """Reads a row of any dialect, under the command's options for field names and labels."""

    messages_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    labelled: Labelled = "refuse"
    has_template: bool = False
    read_elsewhere: frozenset[str] = frozenset()  # the normalized names of the fields that --keep or --where reads

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The fields that can hold the example. A table without any of them is the wrong one.

        The usual name of each kind comes first, since an error lists only a few.
        """
        if self.messages_field:
            return (self.messages_field,)
        answers = (self.completion_field,) if self.completion_field else _ANSWERS
        if self.prompt_field:
            return self.prompt_field, *answers
        return _MESSAGES[0], "prompt", answers[0], *_MESSAGES[1:], *_REQUESTS, *answers[1:]

    @property
    def other_fields(self) -> tuple[str, ...]:
        """The fields that are read if a table has them, but hold no example alone."""
        return *_INPUTS, "history", *_CONTEXT, *_CHOSEN, *_REJECTED, *LABELS

    def read(self, row: dict[str, Any]) -> ParsedRow | Rejected:
        """Parse a row. Raises `Unreadable` if it holds no example, or one that must not be trained as it is."""
        fields = _Fields(row)
        self._refuse_preferences(fields)
        if self._is_labelled_bad(fields):
            return _LABELLED_BAD
        item = self._read_example(fields)
        if isinstance(item.example, Chat) and fields.first_of(_CHOSEN) and _lacks_its_answer(item.example):
            raise Unreadable(self._preference_advice(fields))
        if not fields.unused:
            return item
        if (
            self.labelled == "refuse"
            and "label" in fields.unused
            and _normalized_label(fields.peek("label")) in _VERDICTS
        ):
            item.notes.add(ledger_notes.UNCLEAR_LABEL)
        if any(_has_content(fields.peek(name)) for name in fields.unused if name in _MEDIA_FIELDS):
            item.notes.add(ledger_notes.MEDIA)
        item.notes.update(
            ledger_notes.unread("field", name) for key, name in fields.unused.items() if key not in self.read_elsewhere
        )
        return item

    def _read_example(self, fields: _Fields) -> ParsedRow:
        names_a_pair = self.prompt_field or self.completion_field
        if self.messages_field or not names_a_pair:
            name = self.messages_field or fields.first_of(_MESSAGES)
            if name and (messages := fields.take(name)) is not None:
                return _chat(fields, as_json_list(messages, name))
            if self.messages_field:
                raise self._missing(fields)

        answer_name = self.completion_field or fields.first_of(_ANSWERS)
        prompt_name = self.prompt_field or self._prompt_name(fields, answer_name)
        prompt, answer = fields.take(prompt_name), fields.take(answer_name)
        if prompt is None and answer is None:
            raise self._missing(fields)
        prompt_name, answer_name = prompt_name or "prompt", answer_name or "completion"
        if isinstance(prompt, dict) and "messages" in prompt:  # OpenAI's preference rows nest theirs under `input`
            raise Unreadable(
                f"the field {prompt_name!r} is an object. Name its list: --prompt-field {prompt_name}.messages"
            )
        if prompt_name in _MESSAGES:
            prompt = from_json(prompt, prompt_name)
        elif prompt_name not in _REQUESTS:
            prompt = messages_in(prompt) or prompt
        if isinstance(prompt, list | dict):
            return _continued_chat(fields, prompt, messages_in(answer) or answer)
        if prompt is not None and (prompt_name in _MESSAGES or isinstance(answer, list | dict)):
            return _continued_chat(fields, prompt, answer)
        prompt, answer = _text(prompt, prompt_name), _text(answer, answer_name)
        if prompt_name in _REQUESTS and not self.prompt_field:
            return self._alpaca(fields, prompt, answer)
        if not names_a_pair and any(fields.peek(name) for name in (*_SYSTEM, "tools", "functions", "history")):
            raise Unreadable(
                "a prompt that is text has no place for the row's system text, tools or history. Use `messages`, or "
                "pass --prompt-field prompt to leave them out"
            )
        return _pair(prompt, answer)

    def _prompt_name(self, fields: _Fields, answer_name: str | None) -> str | None:
        if answer_name == "output" and fields.first_of(("instruction",)):  # Alpaca's `prompt` only repeats it
            return "instruction"
        return fields.first_of(("prompt", *_REQUESTS, *_MESSAGES))

    def _alpaca(self, fields: _Fields, instruction: str, answer: str) -> ParsedRow:
        """Read an instruction row: as a chat, or as a text pair if there is no template and nothing needs one."""
        input_name = fields.first_of(_INPUTS) or "input"
        request = "\n\n".join(filter(None, [instruction, _text(fields.take(input_name) or "", input_name)]))
        history = as_json_list(fields.take("history") or [], "history")
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise Unreadable("the field 'history' is not a list of [request, answer] pairs")
        if not (self.has_template or history or _has_tools(fields)):
            system = fields.take(fields.first_of(_SYSTEM))
            return _pair("".join(f"{part}\n\n" for part in (system, request) if part), answer)
        messages = []
        for question, reply in (*history, (request, answer)):
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        return _chat(fields, messages)

    def _missing(self, fields: _Fields) -> Unreadable:
        present = {name: value for name, value in fields.row.items() if value is not None}
        return Unreadable(no_such_field(self.fields, present, FIELD_FLAGS))

    def _refuse_preferences(self, fields: _Fields) -> None:
        """Refuse a row with a rejected answer, unless the user has named the field to train on."""
        if not (self.messages_field or self.completion_field) and fields.peek(fields.first_of(_REJECTED) or "rejected"):
            raise Unreadable(self._preference_advice(fields))

    def _preference_advice(self, fields: _Fields) -> str:
        name = fields.first_of(_CHOSEN)
        chosen = name and fields.peek(name)
        is_whole_chat = isinstance(chosen, list) and len(chosen) > 1 and _role_of(chosen[0]) != "assistant"
        if is_whole_chat:
            flags = f"--messages-field {name}"
        elif name and fields.peek("input.messages"):
            flags = f"--prompt-field input.messages --completion-field {name}"
        elif name:
            flags = f"--completion-field {name}"
        elif messages := fields.first_of(_MESSAGES):  # ms-swift keeps the chosen answer in the usual place
            flags = f"--messages-field {messages}"
        else:
            flags = f"--completion-field {fields.first_of(_ANSWERS) or 'FIELD'}"
        return (
            f"this is preference data, with a chosen and a rejected answer. To train on the chosen ones, pass {flags}"
        )

    def _is_labelled_bad(self, fields: _Fields) -> bool:
        """Whether `--labelled good` drops this row. Without that flag, a row with a KTO label is refused."""
        name = fields.first_of(LABELS)
        if name is None or self.labelled == "all" or name in (self.completion_field, self.prompt_field):
            return False
        label = _normalized_label(fields.peek(name))
        is_good = (_TRUTH | _VERDICTS).get(label)
        if self.labelled == "good":
            if is_good is None:
                raise Unreadable(f"the field {name!r} is {fields.peek(name)!r:.60}, neither true nor false")
            fields.take(name)
            return not is_good
        if label in _TRUTH or (name == "kto_tag" and is_good is not None):
            raise Unreadable(
                f"the field {name!r} labels this answer {'good' if is_good else 'bad'}, as in KTO data. Pass "
                "--labelled good to train on the good ones only, or --labelled all if the field means something else"
            )
        return False


def _normalized_label(label: Any) -> str:
    return str(label).strip().lower()


def _has_content(value: Any) -> bool:
    """Whether a field holds anything. In a CSV file, an empty list is the text `[]`."""
    return bool(value) and value != "[]"


def _lacks_its_answer(chat: Chat) -> bool:
    return bool(chat.turns) and chat.turns[-1].role != "assistant"


def _has_tools(fields: _Fields) -> bool:
    return any(as_json_list(fields.peek(name) or [], name) for name in ("tools", "functions"))


def _role_of(message: Any) -> str:
    return str(normalize_messages([message])[0]["role"])


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise Unreadable(f"the field {name!r} is {'missing or null' if value is None else repr(value)[:60]}, not text")
    return value


def _as_messages(value: Any, role: str) -> list[Any]:
    """A prompt or a completion may be a list of messages, one message, or just its text."""
    if isinstance(value, list):
        return value
    return [value if isinstance(value, dict) else {"role": role, "content": value}]


def _pair(prompt: str, completion: str) -> ParsedRow:
    # After a prompt that is text, it may be just what the model should write.
    noted = {ledger_notes.MESSAGES_AS_TEXT} if messages_in(completion) else set()
    return ParsedRow(Pair(prompt, completion), [prompt, completion], noted)


def _continued_chat(fields: _Fields, prompt: Any, answer: Any) -> ParsedRow:
    """The chat of a prompt and a completion that are messages. Only the completion is trained."""
    before, after = _as_messages(prompt, "user"), _as_messages(answer, "assistant")
    if len(after) > len(before) and normalize_messages(after[: len(before)]) == normalize_messages(before):
        after = after[len(before) :]  # UltraFeedback's answers are whole chats, which repeat the prompt
    return _chat(fields, before + after, untrained=before)


def _chat(fields: _Fields, given: list[Any], untrained: list[Any] | None = None) -> ParsedRow:
    """The chat of the messages `given`, with the row's system text and tools. `untrained` is its prompt, if any."""
    noted: set[str] = set()
    first_trained = len(normalize_messages(untrained)) if untrained else 0
    plain = all(map(is_plain, given)) and all(message["content"].strip() for message in given)
    messages = given if plain else normalize_messages(given)
    if not messages:
        return ParsedRow(Chat([]), [[], None])
    if system := _system_message(fields, messages[0]):
        messages, first_trained = [system, *messages], first_trained + 1
    if plain:
        turns = [
            Turn(m["role"], m["content"], m["role"] == "assistant" and number >= first_trained)
            for number, m in enumerate(messages)
        ]
    else:
        turns = [parse_turn(message, number >= first_trained, noted) for number, message in enumerate(messages)]
    chat = Chat(turns, is_plain=plain)
    if not fields.unused:
        return ParsedRow(chat, [messages, None], noted)
    tools = _given_tools(fields)
    chat.tools = [_schema(tool) for tool in tools] if tools else None
    if arguments := fields.take("chat_template_kwargs"):
        chat.template_args = check_arguments(as_object(arguments, "chat_template_kwargs"), Unreadable)
    return ParsedRow(chat, [messages, tools], noted)


def _system_message(fields: _Fields, first: dict[str, Any]) -> dict[str, str] | None:
    """A message for the row's system field, unless the chat begins with one. A field that differs stays unused."""
    name = fields.first_of(_SYSTEM)
    if name is None:
        return None
    text = fields.peek(name)
    if text and first["role"] != "system":
        return {"role": "system", "content": _text(fields.take(name), name)}
    if not text or first.get("content") == text:
        fields.take(name)
    return None


def _given_tools(fields: _Fields) -> list[Any] | None:
    if tools := as_json_list(fields.take("tools") or [], "tools"):
        return [as_object(tool, "a tool") for tool in tools]
    functions = as_json_list(fields.take("functions") or [], "functions")
    return [as_function(as_object(function, "a function")) for function in functions] or None


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool definition in OpenAI's shape. A built-in tool, such as `{"type": "web_search"}`, stays as it is."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return as_function({_SCHEMA_KEYS.get(key, key): value for key, value in tool.items() if key != "type"})
