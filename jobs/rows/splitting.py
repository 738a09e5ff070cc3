"""Which split a row goes to. A seeded hash decides, so a row's split depends on no other row.

What is hashed must be the same for rows that would leak into each other: a document's text, an example's prompt, or the
field that `--split-by` names. The hash is stored with the row, and `select --fraction` draws by it too.
"""

from dataclasses import dataclass
from typing import Any

from shardmill.base.arrays import Array
from shardmill.base.permutation import in_validation
from shardmill.formats.dataset.kinds import KINDS, SPLIT_HASH, Kind
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.table import Field, Schema
from shardmill.formats.table.digest import hash_each
from shardmill.jobs.inputs.rows import Rejected, bad_row
from shardmill.jobs.rows.recipe import Parsed
from shardmill.jobs.rows.values import whole_if_it_is

_BY_PROMPT = "split_by_prompt"  # among a dataset's options. Before version 3, an example went by all its content


@dataclass(frozen=True, kw_only=True)
class Splitting:
    val_ratio: float = 0
    seed: int = 0
    field: str | None = None  # whose value names a row's group
    by_prompt: bool = False
    stores_hashes: bool = False

    @classmethod
    def following(
        cls, dataset: Manifest | None, kind: Kind, val_ratio: float, seed: int, field: str | None
    ) -> "Splitting":
        """The rule for new rows. Those of a dataset that is there already follow that dataset's."""
        traits = KINDS[kind]
        by_prompt, stores_hashes = traits.has_masks, traits.has_ids
        if dataset and dataset.kind == kind:
            stores_hashes = all(SPLIT_HASH in table.columns for table in dataset.splits.values())
            if "val_ratio" in dataset.options:  # an import has none
                by_prompt = dataset.options.get(_BY_PROMPT, False)
        return cls(
            val_ratio=val_ratio, seed=seed, field=field, by_prompt=by_prompt and not field, stores_hashes=stores_hashes
        )

    @property
    def options(self) -> dict[str, Any]:
        """As the dataset stores them."""
        rule = {"split_by": self.field, _BY_PROMPT: self.by_prompt}
        return {"val_ratio": self.val_ratio, "seed": self.seed} | {name: value for name, value in rule.items() if value}

    @property
    def columns(self) -> Schema:
        return {SPLIT_HASH: Field("<u8")} if self.stores_hashes else {}

    def hashes_of(self, parsed: Parsed) -> Array:
        """One for each item."""
        if parsed.groups is not None:
            return hash_each(parsed.groups)
        return parsed.prompt_hashes if self.by_prompt and parsed.prompt_hashes is not None else parsed.hashes

    def splits_of(self, hashes: Array) -> dict[str, Array]:
        """For each split, which of the hashes go to it."""
        held_out = in_validation(hashes, self.seed, self.val_ratio)
        return {"train": ~held_out, "val": held_out}


def group_named_by(field: str, value: Any) -> bytes | Rejected:
    """From a row's plain value of the field. As in `annotate`, 7 and "7" are the same."""
    value = whole_if_it_is(value)
    if type(value) in (str, int) and (name := str(value).strip()):
        return name.encode(errors="surrogatepass")
    found = "missing or empty" if value is None or isinstance(value, str) else f"{value!r:.60}"
    return bad_row(f"the field {field!r} of --split-by is {found}, and it must be text or an integer")
