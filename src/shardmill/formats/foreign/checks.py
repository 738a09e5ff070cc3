"""The check that most readers of other tools' files make before they trust an offset."""

from shardmill.base.errors import DataError
from shardmill.storage.files import Source


def require_size(source: Source, expected: int, stated_in: str) -> None:
    """Raise unless a file has exactly the size that its header or its index, `stated_in`, implies."""
    if source.size != expected:
        raise DataError(
            f"{source.url} has {source.size:,} bytes, and {stated_in} calls for {expected:,}: it is cut or damaged."
        )
