"""Hive partitioning: a column that is stored in the names of folders, as `lang` is in `lang=en/part-0.parquet`."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

Fields = tuple[tuple[str, str | int | None], ...]
_FOLDER = re.compile(r"(\w[^=]*)=([^=]*)").fullmatch
_INTEGER = re.compile(r"-?[0-9]{1,18}").fullmatch
_NULL = "__HIVE_DEFAULT_PARTITION__"


def _texts_in(url: str) -> dict[str, str | None]:
    """As in Spark, only the folders directly above a file count, so `/runs/lr=0.1/data/a.jsonl` has no such field."""
    found = []
    for name in reversed(url.split("/")[:-1]):
        if not (folder := _FOLDER(name)):
            break
        found.append((unquote(folder[1]), None if folder[2] == _NULL else unquote(folder[2])))
    return dict(reversed(found))


def names_of_text_fields(urls: Iterable[str]) -> tuple[str, ...]:
    """As in pandas, the other fields are integers: those that are one for every file."""
    fields = (field for url in urls for field in _texts_in(url).items())
    return tuple(sorted({name for name, text in fields if text is not None and not _INTEGER(text)}))


def fields_in_folders(url: str, text_fields: tuple[str, ...]) -> Fields:
    return tuple(
        (name, int(text) if text and name not in text_fields and _INTEGER(text) else text)
        for name, text in _texts_in(url).items()
    )
