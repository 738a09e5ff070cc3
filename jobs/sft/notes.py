"""What `sft` counts in the ledger without refusing a row, and which of it the summary warns of."""

from collections.abc import Iterator, Mapping

from shardmill.formats.ledger import UNREAD_ENDING

SPECIAL_TEXT = "with special-token text"
TRUNCATED = "truncated"
FURTHER_EXAMPLE = "from a chat's further answers"
EMPTY_ANSWER = "with an empty answer, which is not trained"
ODD_WEIGHT = "with a loss weight other than 0 or 1, which counts as 1"
TRAINS_OTHER_ROLE = "with a loss flag on a message that is no answer, which is not trained"
TRAILING_MESSAGES = "with messages after the last trained answer, which are left out"
IGNORED_TOOLS = "with tools that the template ignores"
DROPPED_REASONING = "with reasoning that the template drops"
EARLIER_REASONING = "with reasoning that the template drops from earlier turns"
UNCLOSED_ANSWER = "with no token to end the last answer"
MESSAGES_AS_TEXT = "with a completion that is messages as JSON, after a prompt that is plain text"
_UNREAD_LABEL = f"with the field 'label'{UNREAD_ENDING}"
_UNREAD_KEY = "with the message key "

_ADVICE = {
    IGNORED_TOOLS: "Use a template that writes tools.",
    DROPPED_REASONING: "It is not trained. Use a template that writes it, or see if a --template-arg turns it on.",
    EARLIER_REASONING: "It is not trained. --train-on each makes an example of every answer, with its reasoning.",
    UNCLOSED_ANSWER: "This template ends an answer with the next message's header, so the model does not learn to "
    "stop there. Name that token with --eos-token, and it is added.",
    MESSAGES_AS_TEXT: "That JSON is trained as it is. If it is the whole chat, name it with --messages-field.",
    _UNREAD_LABEL: "If 1 marks the good answers and 0 the bad, pass --labelled good.",
    ODD_WEIGHT: "A mask cannot hold weights.",
    TRAINS_OTHER_ROLE: "Only the assistant's messages are trained.",
}


def unread_key(name: str) -> str:
    return f"{_UNREAD_KEY}{name[:60]!r}{UNREAD_ENDING}"


def unread_field(name: str) -> str:
    return f"with the field {name[:60]!r}{UNREAD_ENDING}"


def unread_argument(name: str) -> str:
    return f"with the template argument {name[:60]!r}{UNREAD_ENDING}"


def warnings_of(notes: Mapping[str, int]) -> Iterator[str]:
    for note, count in notes.items():
        if note in _ADVICE or note.startswith(_UNREAD_KEY):
            advice = _ADVICE.get(note, "The model does not see it.")
            yield f"Warning: {count:,} {'example' if count == 1 else 'examples'} {note}. {advice}"
