"""Attributes that were computed on a selection alone, so that an expensive model saw only those rows.

Such an attribute is null for all other rows. A null is also what a function may give, and a condition drops both kinds
alike. That would lose rows if the selection were later replaced by a wider one. So the attribute also stores, for each
row, whether it was computed, and no condition may use it while its selection holds a row for which it was not.
"""

from shardmill.base.arrays import ranges
from shardmill.base.errors import DataError
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import Attribute
from shardmill.formats.rows.attributes import require_attribute, rows_covered
from shardmill.formats.rows.splits import Split

COMPUTED = "computed in {split}"  # the evidence that says of each row of a stored split whether it was computed
_BLOCK_ROWS = 1 << 22


def outgrown_selection(dataset: Dataset, attribute: Attribute, split: str, start: int, stop: int) -> str | None:
    """The selection that an attribute was computed on, if among these stored rows it now has some that were not."""
    if (table := attribute.evidence.get(COMPUTED.format(split=split))) is None:
        return None
    computed, selections = dataset.read(table).column("value"), dataset.manifest.selections
    for name in attribute.options["split"]:
        if name in selections and selections[name].split == split:
            held = Split(dataset, name).holds
            if any((held(*block) & ~computed.fetch(*block)).any() for block in ranges(start, stop, _BLOCK_ROWS)):
                return str(name)
    return None


def require_values(dataset: Dataset, name: str, split: str, start: int, stop: int) -> None:
    """Raise unless an attribute is up to date for these stored rows, so that a job may decide something by it."""
    require_attribute(dataset, name, split, stop)
    attributes = dataset.manifest.attributes
    for used in dataset.manifest.behind([name] if name in attributes else []):
        covered = min(stop, rows_covered(dataset, used, split))
        if used in attributes and (selection := outgrown_selection(dataset, attributes[used], split, start, covered)):
            subject = f"{name!r}" if used == name else f"{name!r} comes from {used!r}, which"
            raise DataError(
                f"The attribute {subject} was computed on the selection {selection!r} alone, which has since gained "
                f"rows that have no value. Run its command again with --overwrite. It is from "
                f"{attributes[used].made_from}"
            )
