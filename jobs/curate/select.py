"""`select`: the rows for which a condition on their attributes holds, as a new split that copies nothing."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from shardmill.formats.arrays import Array
from shardmill.formats.attachments import SELECTED, Selection
from shardmill.formats.attributes import Values, attribute_named, read_values, require_attribute
from shardmill.formats.digest import hash_each, hash_json
from shardmill.formats.errors import UsageError, require
from shardmill.formats.evidence import DUPLICATE, changed_partners
from shardmill.formats.permutation import in_share
from shardmill.formats.splits import Split
from shardmill.formats.table import TableBuilder, write_shards
from shardmill.jobs.curate.units import content_ranges
from shardmill.jobs.frame.attaching import Attaching, dataset_to_attach_to
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.frame.shuffle import RowRange, row_ranges
from shardmill.jobs.frame.stage import Receipt
from shardmill.jobs.options import SelectOptions
from shardmill.jobs.rows.condition import FALSE, NULL, Condition
from shardmill.jobs.rows.sql import CannotEvaluate

OUTSIDE_THE_FRACTION = "outside --fraction"
_QUOTING = "Text stands in 'single quotes', and a name with a dash or a space in \"double quotes\"."
_HASHED_VALUES, _HASHED_ROWS = 1 << 22, 1 << 16  # read at once


@dataclass
class _Choose:
    split: Split
    condition: Condition | None
    attributes: dict[tuple[str, ...], str]  # for each name in the condition
    fraction: float
    fraction_labels: list[int | str]
    writes: bool

    def __call__(self, unit: RowRange) -> Receipt:
        dropped: dict[str, int] = {}
        chosen = self.split.holds(unit.start, unit.stop)
        if self.condition:
            is_true, is_null = self._evaluate(self.condition, unit, chosen)
            dropped = {FALSE: int((~is_true & ~is_null).sum()), NULL: int(is_null.sum())}
            chosen[chosen.copy()] = is_true
        if self.fraction < 1:
            in_fraction = in_share(self._content_hashes(unit), self.fraction, *self.fraction_labels)
            dropped[OUTSIDE_THE_FRACTION] = int((chosen & ~in_fraction).sum())
            chosen &= in_fraction

        places, edges = np.flatnonzero(chosen), self.split.stored_content.edges(unit.start, unit.stop)
        lengths = edges[places + 1] - edges[places]
        columns = {"row": unit.start + places, "start": edges[places], "ends": lengths.cumsum()}
        shards = write_shards(self.split.dataset.folder, SELECTED, columns) if self.writes else []
        return Receipt({"rows": shards}, facts={"rows": len(places), "values": int(lengths.sum()), "dropped": dropped})

    def _evaluate(self, condition: Condition, unit: RowRange, among: Array) -> tuple[Array, Array]:
        dataset, split = self.split.dataset, self.split.stored_name
        columns = {
            path: _as_arrow(read_values(dataset, name, split, unit.start, unit.stop))
            for path, name in self.attributes.items()
        }
        if not among.all():
            columns = {path: column.filter(among) for path, column in columns.items()}
        try:
            return condition.evaluate(columns, int(among.sum()))
        except CannotEvaluate as error:
            raise CannotEvaluate(f"--where {condition.text!r} fails: {error}") from None

    def _content_hashes(self, unit: RowRange) -> Array:
        """An index holds no content, so there the key stands for it."""
        if self.split.dataset.manifest.traits.is_index:
            key_hashes = self.split.stored.column("key_hash").fetch(unit.start, unit.stop)
            return key_hashes.view("<u8")[::2]  # half of each
        content, hashes = self.split.stored_content, []
        for _, edges in content.row_blocks(unit.start, unit.stop, _HASHED_VALUES, _HASHED_ROWS):
            # The beginning of a very long row will do.
            values = content.values.fetch(int(edges[0]), int(min(edges[-1], edges[0] + _HASHED_VALUES)))
            hashes.append(hash_each(values[low:high].tobytes() for low, high in pairwise((edges - edges[0]).tolist())))
        return np.concatenate(hashes)


def _as_arrow(values: Values) -> Any:
    import pyarrow as pa

    if values.edges is None:
        return pa.array(values.data, mask=~values.known)
    buffers = pa.py_buffer(values.edges), pa.py_buffer(values.data)
    if values.string_of is not None:
        strings = pa.LargeStringArray.from_buffers(len(values.edges) - 1, *buffers)
        return pa.DictionaryArray.from_arrays(values.string_of, strings)
    known = pa.py_buffer(np.packbits(values.known, bitorder="little"))
    return pa.LargeStringArray.from_buffers(len(values.known), *buffers, known)


def select_rows(build: Build, options: SelectOptions) -> None:
    dataset = dataset_to_attach_to(build)
    dataset.need_boundaries("select")
    work = _plan(Split(dataset, options.split), options)
    split = work.split
    stored = dataset.manifest.attributes | dataset.manifest.selections
    uses = {name: stored[name].content for name in (options.split, *work.attributes.values()) if name in stored}
    if DUPLICATE in uses:
        build.outcome.remarks += changed_partners(dataset)
    covers = split.selection.covers if split.selection else len(split)
    command = [options.where, options.split, float(options.fraction), options.seed]
    attaching = Attaching(
        build=build,
        dataset=dataset,
        name=options.name,
        kind=Selection,
        title=f"select --name {options.name}",
        command=command,
        in_full=[command, split.content, covers, uses],
    )
    units = _units(split, options.fraction)
    if len(units) <= 1 and build.folder.is_local:
        build.work_here()
    if options.dry_run:  # it may try out a name that is taken
        _Tally.of(build.workers.run_unchecked(work, units)).report(build, "It would keep", split)
        return build.planned(len(units), {})
    if not attaching.begin():
        return

    receipts = list(build.receipts("select", work, units, build.request.digest))
    tally = _Tally.of(receipts)
    if not tally.rows:
        build.discard_work()
        raise NothingToStore(f"The selection would have {tally.describe(split)}. Nothing was stored.")
    listed, values_before = TableBuilder(build.folder, SELECTED), 0
    for receipt in receipts:
        for shard in receipt.shards["rows"]:
            shard.first_row = values_before
            listed.add([shard])
        values_before += receipt.facts["values"]
    rows = listed.write()
    selection = Selection(
        split=split.stored_name,
        rows=rows,
        values=tally.values,
        fingerprint=hash_json([Split(dataset, split.stored_name).content, rows.digests]),
        covers=covers,
        uses=uses,
        facts={"of": len(split), "dropped": tally.dropped},
        made_from=_made_from(options),
        **attaching.hashes,
    )
    if isinstance(old := attaching.present, Selection) and old.fingerprint != selection.fingerprint:
        build.warn(
            f"This replaces the selection {options.name!r} of {old.rows.rows:,} rows, and ends its loader states."
        )
    tally.report(build, "It keeps", split)
    attaching.commit(selection)


def _plan(split: Split, options: SelectOptions) -> _Choose:
    dataset, condition, attributes = split.dataset, None, {}
    if options.where is not None:
        condition = Condition(options.where, types_are_fixed=True)
        attributes = {path: attribute_named(dataset, ".".join(path), _QUOTING) for path in condition.paths}
    is_its_own_split = split.selection is not None and options.name == options.split
    require(
        not is_its_own_split and options.name not in attributes.values(),
        f"The selection {options.name!r} cannot be made from itself, or from what has its name. Choose another name.",
    )
    for name in attributes.values():
        require_attribute(dataset, name, split.stored_name, split.extent)
    # A share of a selection must not be drawn by the numbers that drew the selection.
    selections = sorted({options.split, *attributes.values()} & dataset.manifest.selections.keys())
    labels: list[int | str] = ["fraction", options.seed, *selections]
    work = _Choose(split, condition, attributes, options.fraction, labels, writes=not options.dry_run)
    if condition and len(split):
        _try_on_one_row(work)
    return work


def _try_on_one_row(work: _Choose) -> None:
    """A wrong function or type then shows before any worker starts."""
    row = work.split.stored_row(0)
    trial = replace(work, fraction=1, writes=False)
    try:
        trial(RowRange(row, row + 1, size=0))
    except CannotEvaluate as error:
        raise UsageError(str(error)) from None


def _units(split: Split, fraction: float) -> list[RowRange]:
    traits = split.dataset.manifest.traits
    if fraction == 1 or traits.is_index:
        return row_ranges(split.extent, bytes_each=8, records_each=4)
    units = content_ranges(split.stored, traits.content_column)
    return [RowRange(u.start, min(u.stop, split.extent), u.size) for u in units if u.start < split.extent]


@dataclass
class _Tally:
    rows: int
    values: int
    dropped: dict[str, int]

    @classmethod
    def of(cls, receipts: list[Receipt]) -> "_Tally":
        dropped = sum((Counter(receipt.facts["dropped"]) for receipt in receipts), Counter[str]())
        rows, values = (sum(receipt.facts[name] for receipt in receipts) for name in ("rows", "values"))
        return cls(rows, values, dict(sorted(dropped.items())))

    def report(self, build: Build, opening: str, split: Split) -> None:
        tokens = {"tokens": self.values} if split.dataset.manifest.traits.has_ids else {}
        build.outcome.findings = {"rows": self.rows, **tokens, "dropped": self.dropped}
        build.outcome.remarks.append(f"{opening} {self.describe(split)}.")

    def describe(self, split: Split) -> str:
        traits = split.dataset.manifest.traits
        text = f"{self.rows:,} of {len(split):,} {traits.rows_name}"
        if traits.has_ids:
            text += f" and {self.values:,} of {split.value_count:,} tokens"
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.dropped.items())
        return f"{text} (dropped: {dropped})" if dropped else text


def _made_from(options: SelectOptions) -> str:
    text = options.split
    if options.where is not None:
        text += f" where {' '.join(options.where.split())}"
    if options.fraction < 1:
        text += f", a fraction of {options.fraction:g}"
        if options.seed:
            text += f" with seed {options.seed}"
    return text
