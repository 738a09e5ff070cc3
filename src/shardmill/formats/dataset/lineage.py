"""What a dataset records of the datasets that its rows were rewritten from, as by `tokenize DATASET`.

The record holds the digests of the source's tables as they were read. A repeated command or an append compares them
with the beginnings of today's tables, to tell a source that has grown from one that has changed. Nothing else needs the
source: the rows' way back to their files is copied into the dataset's own provenance.
"""

from typing import Any

import msgspec

from shardmill.formats.dataset.attachments import Attachment, Attribute
from shardmill.formats.table import Count
from shardmill.formats.table.digest import Digest

CARRIED = "carried"  # among the facts of an attribute that came with the rows: a hash of the options that computed it
Digests = dict[str, Digest]  # of a table's columns


class SplitRead(msgspec.Struct, kw_only=True):
    """A split or a selection of the source, as it was when its rows were last read."""

    name: str
    stored: str  # the stored split that has its rows
    covers: Count  # how many of that split's first rows have been read, or were not selected
    content: Digests  # of the stored split
    listed: Digests | None  # of a selection's list of rows
    attributes: dict[str, Digests]  # of those that came along, or that the command names


class SourceDataset(msgspec.Struct, kw_only=True):
    """A dataset that rows were read from."""

    url: str
    key: str  # a hash of its first input file, by which it is known after it has grown or moved
    files: Count  # how many input files it had
    options: dict[str, Any]  # those that chose and edited its rows, which an append from it must repeat
    splits: dict[str, SplitRead]  # by the name that each was given
    left_behind: dict[str, str]  # the attributes that did not come along, each with the reason
    is_complete: bool  # false if a limit ended the job before the last row
    split_before_map: bool  # whether --map has edited texts whose split was decided by the text in their file
    holds_out_by_choice: bool = False  # whether a selection, and no hash, has decided which rows are not in `train`


def is_carried(attachment: Attachment | None) -> bool:
    """Whether an attachment is an attribute whose values were copied from a source dataset."""
    return isinstance(attachment, Attribute) and CARRIED in attachment.facts
