"""For datasets of numbered texts with scores, as the fixture `store` makes them."""

import shardmill
from shardmill.loaders import TokenDocuments
from tests.helpers import HERE


def text_of(number, ending=""):
    return " ".join(f"w{number}x{n}" for n in range(60)) + ending


def values(path, name, split="train"):
    return TokenDocuments(path, split).attribute(name).tolist()


def select(path, name, where=None, **options):
    return shardmill.select(path, name=name, where=where, **options, **HERE)
