"""The hidden file beside an export. `export` writes it, and `import` reads it to know the export's splits."""

import re
from typing import Annotated

import msgspec

from shardmill.jobs.options import ExportSettings
from shardmill.storage.folder import Folder

EXPORT_RECORD = ".shardmill-export.json"
DATASET_CARD = ".huggingface.yaml"  # hidden, so that readers of a whole folder of Parquet files pass over it
# The files that a record lists may be deleted, so none may lie outside its folder, or be hidden.
_FileName = Annotated[str, msgspec.Meta(pattern=rf"\A([^./][^/]*|{re.escape(DATASET_CARD)})\Z")]


class ExportRecord(msgspec.Struct, omit_defaults=True):
    """What an export was made from, and which files it has, to tell those from the user's."""

    content: str  # a hash of all in the dataset that shapes an export; empty while files are being moved
    options: ExportSettings
    sizes: dict[_FileName, int]
    recipe_dataset: str = ""  # if a recipe has made it: the way from this folder to the dataset, which it may follow

    def untouched(self, present: dict[str, int]) -> list[str]:
        """The export's files among those present. A file that has another size by now is someone else's."""
        if not self.content:  # the move was cut short, so each may be the old file or the new
            return [name for name in self.sizes if name in present]
        return [name for name, size in self.sizes.items() if present.get(name) == size]


def read_record(folder: Folder) -> ExportRecord | None:
    """The folder's record, unless it has none or a damaged one."""
    try:
        return msgspec.json.decode(folder.read(EXPORT_RECORD) or b"", type=ExportRecord)
    except (msgspec.DecodeError, ValueError):
        return None
