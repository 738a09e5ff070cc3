"""Chat templates, rendered as transformers renders them but without importing it. Planning compares the two."""

import datetime
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from shardmill.formats.arrays import Lazy
from shardmill.formats.faults import raise_if_machine_fault
from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.sft.conversations import Message

TAG_OPENS, TAG_CLOSES = "\ufdd0", "\ufdd1"  # noncharacters
_SHOW_TAGS = "shardmill_shows_tags"


class _Generation(jinja2.ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_wrap", [jinja2.nodes.Name(_SHOW_TAGS, "load")])
        return jinja2.nodes.CallBlock(call, [], [], body).set_lineno(line)

    def _wrap(self, shown: bool, caller: Callable[[], str]) -> str:
        return f"{TAG_OPENS}{caller()}{TAG_CLOSES}" if shown else caller()


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@dataclass
class Template(Lazy):
    source: str
    variables: dict[str, Any]  # the tokenizer's special tokens
    today: datetime.date  # fixed by the driver, so that all workers print one date

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool = False, tags: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompt, _SHOW_TAGS: tags}
        try:
            # Sharing skips a copy of the globals, which is a third of a short render.
            context = self._compiled.new_context(self._globals | given, shared=True)
            return "".join(self._compiled.root_render_func(context))
        except Exception as error:  # a template can raise anything
            raise_if_machine_fault(error)
            raise Unreadable(f"the chat template fails on it: {error}") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        extensions = [_Generation, jinja2.ext.loopcontrols]
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        sandbox.filters["tojson"] = _to_json
        return sandbox.from_string(self.source)

    @cached_property
    def _globals(self) -> dict[str, Any]:
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda form: self.today.strftime(form),
            "documents": None,
        }
        return {**self._compiled.globals, **helpers, **self.variables}
