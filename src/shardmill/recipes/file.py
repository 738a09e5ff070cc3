"""Reading a recipe: from its YAML to the words of each step, with the variables' values in place.

A step is cut into words first, by a shell's rules for quotes, and the values go into the words afterwards. So no value
can become two words, end a quote or start a flag. Every scalar stays the text that was typed: `0.10`, `no` and `007`.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import yaml

from shardmill.base.errors import ShardmillError, UsageError, listing, require
from shardmill.jobs.options import RunOptions, as_list
from shardmill.storage.files import Source, is_local, kind_of, locate, refuse_credentials

_MOST_BYTES = 16 << 20
_NAME = r"[A-Za-z_][\w-]*"
_REFERENCE = re.compile(rf"\$\$\{{|\$\{{(?:({_NAME})\}})?")  # an escape, a variable, or the start of a broken one
# As in a script: a backslash at the end of a line, whose break YAML may have made a space, and a line with a comment.
_CONTINUATION = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\s\\(?=\s)|\n *#[^\n]*|\\.""", re.DOTALL)
_IN_ANOTHER_STYLE = re.compile(r"(?:\$|\{\{)(\w+)").findall  # as in a shell, or in Jinja
_SECOND_COMMAND = re.compile(r"\n\s*(?:shardmill )?(tokenize|annotate|dedup|decontaminate|select|export) ").search
_FORM = "A recipe has `steps`, a list of command lines, and may have `variables`."


@dataclass(frozen=True)
class Line:
    """A place in a recipe."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"

    def refuse(self, message: str) -> NoReturn:
        raise UsageError(f"{self}: {message}")

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except ShardmillError as error:
            error.args = (f"{self}: {error}",)
            raise


@dataclass(frozen=True)
class CommandLine:
    """A step's words, with the values of the variables."""

    line: Line
    words: list[str]
    dashed_by_a_value: list[int]  # the words that begin with a dash only because a variable's value does


@dataclass(frozen=True)
class RecipeFile:
    """A recipe's text, and the values that the user has given its variables."""

    name: str
    text: str
    given: dict[str, str]

    @classmethod
    def of(cls, options: RunOptions) -> "RecipeFile":
        name = os.fspath(options.recipe)
        return cls(name, _read(name) if options.text is None else options.text, _given_values(options.set))

    def command_lines(self) -> list[CommandLine]:
        top = self._members(self._document(), _FORM)
        for key, node in top.items():
            if key not in ("variables", "steps"):
                self._line(node).refuse(f"{key!r} has no meaning here. {_FORM}")
        steps = top.get("steps")
        if not (isinstance(steps, yaml.SequenceNode) and steps.value):
            self._line(steps).refuse(_FORM)
        variables = self._variables(top.get("variables"))
        return [self._command_line(node, variables) for node in steps.value]

    def _document(self) -> Any:
        try:
            return yaml.compose(self.text, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:  # its own message would quote the file
            mark = error.problem_mark or error.context_mark
            Line(self.name, mark.line + 1 if mark else 1).refuse(
                f"this is no valid YAML: {error.problem}. Indent with spaces. In {{...}}, put a ${{variable}} in "
                "quotes. A step that has ': ' in it goes on the line after `- >-`."
            )
        except (yaml.YAMLError, RecursionError):
            raise UsageError(f"{self.name} is no valid YAML.") from None

    def _line(self, node: Any) -> Line:
        return Line(self.name, node.start_mark.line + 1 if node else 1)

    def _members(self, node: Any, usage: str) -> dict[str, Any]:
        if not isinstance(node, yaml.MappingNode):
            self._line(node).refuse(usage)
        members = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._line(key).refuse(usage)
            if key.value in members:
                self._line(key).refuse(f"{key.value!r} is there twice.")
            members[key.value] = value
        return members

    def _variables(self, node: Any) -> dict[str, str]:
        """Each variable's value. One in the file may use those above it."""
        is_empty = node is None or (isinstance(node, yaml.ScalarNode) and not node.value)
        members = {} if is_empty else self._members(node, "`variables` gives each name a value, as in {out: web}.")
        if unknown := sorted(self.given.keys() - members.keys()):
            raise UsageError(f"{self.name} has no variable {listing(unknown)} to set. It has {listing(list(members))}.")
        variables: dict[str, str] = {}
        for name, value in members.items():
            if not isinstance(value, yaml.ScalarNode):
                self._line(value).refuse(f"the value of {name!r} must be one word. For several files, use a pattern.")
            if name not in self.given and not value.value and not value.style:
                self._line(value).refuse(f"the variable {name!r} has no value. Pass --set {name}=VALUE.")
            variables[name] = self.given[name] if name in self.given else self._fill(value, value.value, variables)
        return variables

    def _fill(self, node: Any, text: str, variables: Mapping[str, str]) -> str:
        def value_of(reference: re.Match[str]) -> str:
            if reference[0] == "$${":
                return "${"
            if reference[1] is None:
                self._line(node).refuse("`${` begins a variable, as in ${out}. For the text itself, write `$${`.")
            if reference[1] not in variables:
                self._line(node).refuse(f"there is no variable {reference[1]!r}, only {listing(list(variables))}.")
            return variables[reference[1]]

        return _REFERENCE.sub(value_of, text)

    def _command_line(self, node: Any, variables: Mapping[str, str]) -> CommandLine:
        line = self._line(node)
        if not isinstance(node, yaml.ScalarNode):
            line.refuse("a step is a command line. One that has ': ' in it goes on the line after `- >-`.")
        try:
            typed = shlex.split(_CONTINUATION.sub(lambda found: " " if found[0][0].isspace() else found[0], node.value))
        except ValueError:
            line.refuse("a quote is not closed. In YAML, ' #' begins a comment, unless the step follows `- >-`.")
        typed = typed[1:] if typed[:1] == ["shardmill"] else typed
        if not typed:
            line.refuse("this step is empty.")
        if forgotten := _SECOND_COMMAND(self.text[node.start_mark.index : node.end_mark.index].lstrip(">|-\r\n ")):
            line.refuse(f"this step goes on with a line that begins with `{forgotten[1]}`. Is a dash missing there?")
        for name in (name for word in typed for name in _IN_ANOTHER_STYLE(word) if name in variables):
            line.refuse(f"write the variable {name!r} as ${{{name}}}.")
        words = [self._fill(node, word, variables) for word in typed]
        for word in (word for word, filled in zip(typed, words, strict=True) if word and not filled):
            line.refuse(f"{word} is empty.")
        with line.named_in_errors():
            for word in words:
                refuse_credentials(word)
        dashed = [place for place, word in enumerate(words) if word.startswith("-") and typed[place][0] != "-"]
        return CommandLine(line, words, dashed)


def _read(name: str) -> str:
    url = locate(name)
    require(kind_of(url) in ("file", "other"), f"There is no recipe {name}.")
    with open(url, "rb") if is_local(url) else Source.at(url).open() as file:  # it may be a pipe
        data = file.read(_MOST_BYTES + 1)
    require(len(data) <= _MOST_BYTES, f"{name} is larger than {_MOST_BYTES >> 20} MiB, the limit for a recipe.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{name} is not UTF-8. Save it in that encoding.") from None


def _given_values(given: Any) -> dict[str, str]:
    if isinstance(given, Mapping):
        for name, value in given.items():
            is_a_word = isinstance(value, str | int | float | os.PathLike)
            require(is_a_word, f"The value of {name!r} must be a text, a path or a number, and not {value!r:.60}.")
        return {name: str(value) for name, value in given.items()}
    for text in as_list(given):
        require("=" in text, f"--set takes NAME=VALUE, not {text!r}.")
    return dict(text.split("=", 1) for text in as_list(given))
