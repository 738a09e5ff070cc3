"""What a loader's state records of its order, beside the position.

Stored states hold these names and values, so they cannot change.
"""

from typing import Annotated, Any

import msgspec

Settings = dict[str, Any]  # JSON
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class Extent(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far a dataset reached at some time. After appends, `MapDataset.as_it_was` finds that dataset again by it."""

    size: _Count | None = None  # its length, if that is known
    content: str = ""  # this and the next are those of the split that it read
    rows: _Count = 0
    covers: _Count = 0  # for a selection, the stored rows that it had decided on
    banks: tuple[str, ...] = ()  # the content of each
    row_settings: Settings = {}  # whatever else decided its rows
    inner: tuple["Extent", ...] = ()  # of the datasets that it was made of


class Era(msgspec.Struct, frozen=True, array_like=True):
    """The epochs that a run has spent on a dataset before it grew: those since the previous era, and before `stop`."""

    stop: _Count
    extent: Extent


class Growth(msgspec.Struct, omit_defaults=True):
    """A dataset as the saving loader had opened it, and the eras that the run has spent on less of it."""

    extent: Extent
    eras: list[Era] = []


class SavedOrder(msgspec.Struct, kw_only=True, omit_defaults=True):
    """All that a saved position depends on. `Order.describe` gives the first three, and `Order.history` the others."""

    dataset: Settings
    order: Settings
    details: Settings | None = None  # None in a state of version 1
    growth: Growth | None = None  # likewise
    past: Settings | None = None  # of a schedule
    source_details: dict[str, Settings] = {}
    source_growth: dict[str, Growth] = {}  # in a mixture or a schedule
