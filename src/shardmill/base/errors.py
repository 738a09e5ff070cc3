"""The errors that users see: a message with the file, the cause and the way out."""

import re

RESUME = "Finished work is kept: run the same command again to resume."
# Control characters but newline and tab, the bidirectional overrides, and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class ShardmillError(Exception):
    """A failure that ends a command."""


class DataError(ShardmillError, ValueError):
    """An input or a dataset is not what it must be."""


class UsageError(ShardmillError, ValueError):
    """The arguments make no sense, whatever the data."""


class MachineError(ShardmillError, OSError):
    """Memory, a disk, the network, a permission or a package failed. The data may be sound."""

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self.args, {"errno": self.errno}


class NoAnswer(MachineError):
    """Ray has stopped answering."""


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def listing(names: list[str], most: int = 12) -> str:
    """Quote some names for a message."""
    shown = ", ".join(repr(name[:200]) for name in names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
