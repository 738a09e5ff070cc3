"""Splits in the names of files and folders, as in `train-0.jsonl`, `c4-validation.json.gz` and `test/0.parquet`."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from shardmill.formats.errors import DataError, listing

ALL = "all"  # as a split's name: every file, as in `datasets`
_TRAIN = "train|training"
_HELD_OUT = "test|testing|val|valid|validation|dev|eval|evaluation"  # the words that `datasets` knows


def _with_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-zA-Z])({words})(?![a-zA-Z])")


def named_after(split: str, paths: Sequence[str]) -> set[str]:
    """Those in which a name begins with the split's; or if none does, those in which it stands as a word."""
    at_the_start = re.compile(rf"/{re.escape(split)}(?![a-zA-Z])")
    as_a_word = _with_word(_TRAIN if split == "train" else re.escape(split))
    return set(filter(at_the_start.search, paths)) or set(filter(as_a_word.search, paths))


def refuse_held_out_files(urls: Sequence[str], accepted: Collection[str]) -> None:
    """A `test` file or folder beside a `train` one would end up in the training rows."""
    is_train, is_held_out = _with_word(_TRAIN).search, _with_word(_HELD_OUT).search
    with_training_files, held_out = set(), defaultdict(list)
    for url in urls:
        folder = ""
        for name in url.split("/") if is_train(url) or is_held_out(url) else ():
            if is_train(name):
                with_training_files.add(folder)
            elif is_held_out(name) and url not in accepted:
                held_out[folder].append(url)
            folder += f"{name}/"
    if found := [url for folder in held_out if folder in with_training_files for url in held_out[folder]]:
        raise DataError(
            f"The inputs have training files and held-out ones, such as {listing(found, 3)}, and all would be read "
            "alike. Name only the training files, or their folder with --split train. To read all, pass --split all."
        )


def refuse_unpacked_copies(urls: Sequence[str], accepted: Collection[str]) -> None:
    """`gunzip -k` leaves `a.jsonl` beside `a.jsonl.gz`, and their rows would be there twice."""
    present = set(urls)
    for url in urls:
        unpacked, ending = os.path.splitext(url)
        if ending and unpacked in present and not (url in accepted and unpacked in accepted):
            raise DataError(
                f"The inputs have both {unpacked} and {url}, which probably hold the same rows. Name only one of them, "
                "as with a pattern. If they differ, add the other with --append, or rename it."
            )
