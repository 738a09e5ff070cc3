"""Prepare training data on Ray. `shardmill.loaders` serves it to PyTorch."""

from shardmill.api import (
    bank,
    embed,
    export,
    import_,
    index,
    info,
    prune,
    pull,
    records,
    sft,
    show,
    submit,
    tokenize,
    verify,
)
from shardmill.formats.errors import DataError, MachineError, ShardmillError, UsageError
from shardmill.views.summary import Summary

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "MachineError",
    "ShardmillError",
    "Summary",
    "UsageError",
    "bank",
    "embed",
    "export",
    "import_",
    "index",
    "info",
    "prune",
    "pull",
    "records",
    "sft",
    "show",
    "submit",
    "tokenize",
    "verify",
]
