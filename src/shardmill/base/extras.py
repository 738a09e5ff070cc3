"""Libraries that only some commands need, and that users install as one of the package's extras."""

import importlib.util

from shardmill.base.errors import require


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Raise unless a top-level module is installed. It is not imported, so a job can ask before any of its work."""
    require(
        importlib.util.find_spec(module),
        f"{purpose} needs the library {module}. Install it with: pip install 'shardmill[{extra}]'",
    )
