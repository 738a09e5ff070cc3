"""Prepare training data on Ray. `shardmill.loaders` serves it to PyTorch."""

from shardmill.api import bank, embed, export, import_, index, info, pull, records, sft, show, submit, tokenize, verify
from shardmill.formats.errors import DataError, ShardmillError, UsageError
from shardmill.views.summary import Summary

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "ShardmillError",
    "Summary",
    "UsageError",
    "bank",
    "embed",
    "export",
    "import_",
    "index",
    "info",
    "pull",
    "records",
    "sft",
    "show",
    "submit",
    "tokenize",
    "verify",
]
