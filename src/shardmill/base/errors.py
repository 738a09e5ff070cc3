"""The errors that users see, and helpers for their messages. A message names the file, the cause and the remedy."""

import re

RESUME = "Finished work is kept: run the same command again to resume."
# Control characters but newline and tab, the bidirectional overrides, and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class ShardmillError(Exception):
    """The base of all errors that shardmill raises on purpose. The command line prints one without a traceback."""


class DataError(ShardmillError, ValueError):
    """An input or a dataset is not what it must be."""


class DamagedData(DataError):
    """A dataset's stored bytes are not those that were written. No option skips this error as a bad row or image."""


class Conflict(DataError):
    """Another command's result is where this one's would go. A recipe gives its own remedy after the `cause`."""

    def __init__(self, cause: str, remedy: str = "Pass --overwrite to replace it.") -> None:
        super().__init__(f"{cause} {remedy}")
        self.cause, self.remedy = cause, remedy

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.cause, self.remedy)


class UsageError(ShardmillError, ValueError):
    """The arguments make no sense, whatever the data."""


class MachineError(ShardmillError, OSError):
    """Memory, a disk, the network, a permission or a package failed. The data may be sound."""

    def __reduce__(self) -> tuple[object, ...]:
        """Keep `errno` in the pickle. OSError keeps it only if it was an argument of the constructor."""
        return type(self), self.args, {"errno": self.errno}


class NoAnswer(MachineError):
    """A call to Ray has timed out."""


def printable(text: str) -> str:
    """Escape every character that a terminal would act on, so that users' data is safe to print."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def require(condition: object, message: str) -> None:
    """Check an argument: raises a `UsageError` with the message unless the condition holds."""
    if not condition:
        raise UsageError(message)


def listing(names: list[str], most: int = 12) -> str:
    """Quote names for a message, as in `'a', 'b' and 3 more`. Only the first `most` are shown."""
    shown = ", ".join(repr(name[:200]) for name in names[:most]) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def counted(count: int, noun: str) -> str:
    """A count with a regular noun, as in `1 unit` and `1,200 units`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
