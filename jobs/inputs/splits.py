"""Splits in the names of files and folders, as in `train-0.jsonl`, `c4-validation.json.gz` and `test/0.parquet`."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from shardmill.formats.errors import DataError

ALL = "all"  # as a split's name: every file, as in `datasets`


def _with_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-zA-Z])({words})(?![a-zA-Z])")


# The words that `datasets` knows.
_TRAIN = _with_word("train|training")
_HELD_OUT = _with_word("test|testing|val|valid|validation|dev|eval|evaluation")


def named_after(split: str, paths: Sequence[str]) -> set[str]:
    """Those in which a name begins with the split's; or if none does, those in which it stands as a word."""
    if beginning := set(filter(re.compile(rf"/{re.escape(split)}(?![a-zA-Z])").search, paths)):
        return beginning
    if split != "train":
        return set(filter(_with_word(re.escape(split)).search, paths))
    return set(filter(_TRAIN.search, paths)) if any(map(_HELD_OUT.search, paths)) else set()


def held_out_beside_training_files(urls: Sequence[str]) -> list[str]:
    """Those of a file or a folder such as `test` that lies beside one such as `train`."""
    with_training_files, held_out = set(), defaultdict(list)
    for url in urls:
        folder = ""
        for name in url.split("/") if _TRAIN.search(url) or _HELD_OUT.search(url) else ():
            if _TRAIN.search(name):
                with_training_files.add(folder)
            elif _HELD_OUT.search(name):
                held_out[folder].append(url)
            folder += f"{name}/"
    return [url for folder in held_out if folder in with_training_files for url in held_out[folder]]


def held_out_by_name(urls: Sequence[str]) -> list[str]:
    """Those of files such as `test.jsonl`, unless they lie in a folder such as `train`."""
    places = {url: url.split("/")[-2:] for url in urls}
    return [url for url, (folder, name) in places.items() if _HELD_OUT.match(name) and not _TRAIN.match(folder)]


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
