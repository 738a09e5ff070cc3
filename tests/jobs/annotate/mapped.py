"""Running `annotate --map` in this process, and reading what it has stored."""

import shardmill
from shardmill.loaders import TokenDocuments
from tests.helpers import HERE


def annotate(path, function, **options):
    return shardmill.annotate(path, map=function, **HERE, **options)


def values(path, name, split="train"):
    return TokenDocuments(path, split=split).attribute(name).tolist()
