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
class HivePartitioning:
    """The Hive partitioning of one job's inputs: which folders give fields, and the type of each field."""

    roots: tuple[str, ...] = ()  # the folders that the user named
    text_fields: tuple[str, ...] = ()  # any other field is an integer in every file

    @classmethod
    def of(cls, urls: Iterable[str], roots: Iterable[str]) -> "HivePartitioning":
        """Infer the partitioning of these files, which were found under the folders `roots`."""
        untyped = cls(tuple(f"{root.rstrip('/')}/" for root in roots))
        fields = (field for url in urls for field in untyped._texts_in(url).items())
        text_fields = {name for name, text in fields if text is not None and not _INTEGER(text)}
        return cls(untyped.roots, tuple(sorted(text_fields)))

    def fields_of(self, url: str) -> Fields:
        """The names and values that a file's rows get from its folders."""
        return tuple(
            (name, int(text) if text and name not in self.text_fields and _INTEGER(text) else text)
            for name, text in self._texts_in(url).items()
        )

    def _texts_in(self, url: str) -> dict[str, str | None]:
        """The unparsed value of each `key=value` folder that counts for a file.

        As in Spark, those are all such folders below a root, and those directly above the root or the file. So
        `/runs/lr=0.1/data/a.jsonl` has the field `lr` only if `/runs` was named.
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
