"""Hive partitioning: a column that is stored in the names of folders, as `lang` is in `lang=en/part-0.parquet`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote

Fields = tuple[tuple[str, str | int | None], ...]
_FOLDER = re.compile(r"(\w[^=]*)=([^=]*)").fullmatch
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}").fullmatch  # as in DuckDB, `007` stays text
_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Partitioning:
    """How the folders of one job's inputs give fields."""

    roots: tuple[str, ...] = ()  # the folders that were named
    text_fields: tuple[str, ...] = ()  # the others are integers, as they are for every file

    @classmethod
    def of(cls, urls: Iterable[str], roots: Iterable[str]) -> "Partitioning":
        untyped = cls(tuple(f"{root.rstrip('/')}/" for root in roots))
        fields = (field for url in urls for field in untyped._texts_in(url).items())
        text_fields = {name for name, text in fields if text is not None and not _INTEGER(text)}
        return cls(untyped.roots, tuple(sorted(text_fields)))

    def fields_of(self, url: str) -> Fields:
        return tuple(
            (name, int(text) if text and name not in self.text_fields and _INTEGER(text) else text)
            for name, text in self._texts_in(url).items()
        )

    def _texts_in(self, url: str) -> dict[str, str | None]:
        """From all folders below a named one, and from those directly above it or the file, as in Spark.

        So `/runs/lr=0.1/data/a.jsonl` has the field `lr` only if `/runs` was named.
        """
        if "=" not in url:
            return {}
        names, found = url.split("/")[:-1], []
        root = min((root for root in self.roots if url.startswith(root)), key=len, default=url)
        for depth, name in reversed(list(enumerate(names))):
            if folder := _FOLDER(name):
                found.append((unquote(folder[1]), None if folder[2] == _NULL else unquote(folder[2])))
            elif depth < root.count("/"):
                break
        return dict(reversed(found))
