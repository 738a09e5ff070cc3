"""Prepare training data on Ray. `shardmill.loaders` serves it to PyTorch."""

from shardmill.api import (
    annotate,
    bank,
    checksum,
    decontaminate,
    dedup,
    embed,
    export,
    import_,
    index,
    info,
    prune,
    pull,
    records,
    select,
    sft,
    show,
    submit,
    tokenize,
    verify,
)
from shardmill.base.errors import DataError, MachineError, ShardmillError, UsageError
from shardmill.cluster.session import Session
from shardmill.views.summary import Summary

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "MachineError",
    "Session",
    "ShardmillError",
    "Summary",
    "UsageError",
    "annotate",
    "bank",
    "checksum",
    "decontaminate",
    "dedup",
    "embed",
    "export",
    "import_",
    "index",
    "info",
    "prune",
    "pull",
    "records",
    "select",
    "sft",
    "show",
    "submit",
    "tokenize",
    "verify",
]
