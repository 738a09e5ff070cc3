"""`annotate --from`: fields of other files become attributes of the rows that have the same key.

The files are read into a table of keys and values. Both sides' keys are shuffled by their hashes and joined. Each
value then travels to the rows that asked for it, in fragments of a fixed size, since a shuffle's records have one.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmill.base.arrays import Array, ranges, spread
from shardmill.base.errors import require
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute
from shardmill.formats.rows.attributes import Values, read_stored
from shardmill.formats.table import TableReader, write_shards, write_table
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.attach.attaching import PendingAttachment, claim, commit, dataset_to_attach_to
from shardmill.jobs.attach.key_join import DatasetKeys, KeyJoin, KeyRecipe
from shardmill.jobs.attach.side_rows import SideFiles, SideRows
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.shuffle import ByPosition, Shuffled, shuffle
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.inputs.rows import Reading
from shardmill.jobs.options import AnnotateOptions, as_list
from shardmill.jobs.rows.filters import RowChoices
from shardmill.jobs.rows.kept import kept_as_text, parse_keep
from shardmill.jobs.stored.units import PositionRange, Positions, partition_rows
from shardmill.storage.folder import Folder

_FRAGMENT_BYTES = 23
_FRAGMENT = np.dtype([("position", "<i8"), ("size", "u1"), ("bytes", "u1", _FRAGMENT_BYTES)])
_PARTITION_BYTES = 16 << 20  # of one attribute's values, about


def annotate_from_files(build: Build, options: AnnotateOptions) -> None:
    dataset, keep = dataset_to_attach_to(build), parse_keep(options.keep)
    require(options.on or dataset.manifest.traits.is_index, "Name the files' key with --on.")
    on = options.on or "key"
    keys, key_field = DatasetKeys.named_by(dataset, on, options.root)
    require(keys.index or not options.by_folder, "--by-folder is for a join by the keys of an index's samples.")
    reading = replace(Reading.of(options), fields=(key_field,), flag_for_fields="--on")
    files = SideFiles.find(build, options.from_, reading, RowChoices(keep=keep, as_text=kept_as_text(options.keep)))
    pending = {
        name: PendingAttachment(
            build=build,
            dataset=dataset,
            name=name,
            kind=Attribute,
            command="annotate --from",
            options={"from": hash_json(files.identity), "on": on, "by_folder": options.by_folder},
            inputs=keys.identity,
        )
        for name in keep
    }
    if not claim(list(pending.values())):
        return
    if build.mode.dry_run:
        return build.planned(0, files.plan)

    side = files.read("read", KeyRecipe(key_field, list(keep.values())), key_field)
    step = _partition_rows_for(side)
    positions = Positions([table.rows for table in dataset.manifest.splits.values()], step)
    side_positions = Positions([len(side.rows)], step)
    requests = KeyJoin(build, keys, positions, side, side_positions, options.by_folder).run()

    attributes = {}
    made_from = f"annotate --from {files} --on {on} --keep {' --keep '.join(as_list(options.keep))}"
    if options.by_folder:
        made_from += " --by-folder"
    units = positions.units()
    for name, kept in side.kept.items():
        send = _Send(TableReader(build.folder, kept.splits["train"]), kept, requests, positions.partitioning(_FRAGMENT))
        sent = build.receipts(f"send {name}", send, side_positions.units(), [kept, requests.identity, positions])
        fragments = shuffle(build, name, send.by_position, sent)
        write = _Write(build.folder, kept, fragments)
        written = list(build.receipts(f"write {name}", write, units, [kept.type, fragments.identity]))
        splits = {}
        for part, split in enumerate(dataset.manifest.splits):
            own = (receipt for unit, receipt in zip(units, written, strict=True) if unit.part == part)
            splits[split] = write_table(build.folder, VALUE_COLUMNS[kept.type], shards_in(own, "values"))
        attributes[pending[name]] = Attribute(
            type=kept.type, splits=splits, made_from=made_from, **pending[name].record
        )
    commit(attributes)


def _partition_rows_for(side: SideRows) -> int:
    """Fewer where the strings are long."""
    most_values = max(attribute.splits["train"].counts["value"] for attribute in side.kept.values())
    return max(min(partition_rows(), _PARTITION_BYTES * len(side.rows) // max(most_values, 1)), 1)


@dataclass
class _Send:
    table: TableReader
    kept: Attribute
    requests: Shuffled
    by_position: ByPosition

    def __call__(self, unit: PositionRange) -> Receipt:
        values, runs = read_stored(self.table, self.kept.type, unit.start, unit.stop), []
        for block in self.requests.blocks(unit):  # one key can be that of very many rows
            requests = block[values.known[block["side_row"] - unit.start]]
            for low, high in ranges(0, len(requests), self.by_position.step):
                rows, positions = requests["side_row"][low:high] - unit.start, requests["position"][low:high]
                runs += self.by_position.write_run(self.table.folder, _fragments(values, rows, positions))
        return Receipt({"runs": runs})


def _fragments(values: Values, rows: Array, positions: Array) -> Array:
    """At least one for each value, since none at all means null."""
    offsets = values.offsets
    if offsets is None:  # numbers, which are all of one size
        offsets = np.arange(len(values.known) + 1) * values.data.itemsize
    counts = np.maximum(-(-(offsets[rows + 1] - offsets[rows]) // _FRAGMENT_BYTES), 1)
    starts = np.repeat(offsets[rows], counts) + _FRAGMENT_BYTES * spread(np.zeros_like(counts), counts)
    padded = np.concatenate([values.data.view(np.uint8), np.zeros(_FRAGMENT_BYTES, np.uint8)])
    fragments = np.empty(len(starts), _FRAGMENT)
    fragments["position"] = np.repeat(positions, counts)
    fragments["size"] = np.minimum(np.repeat(offsets[rows + 1], counts) - starts, _FRAGMENT_BYTES)
    fragments["bytes"] = np.lib.stride_tricks.sliding_window_view(padded, _FRAGMENT_BYTES)[starts]
    return fragments


@dataclass
class _Write:
    folder: Folder
    kept: Attribute
    fragments: Shuffled

    def __call__(self, unit: PositionRange) -> Receipt:
        fragments, schema = self.fragments.read(unit), VALUE_COLUMNS[self.kept.type]
        fragments = fragments[np.argsort(fragments["position"], kind="stable")]
        rows = fragments["position"] - unit.first_position
        is_filled = np.arange(_FRAGMENT_BYTES) < fragments["size"][:, None]
        data = fragments["bytes"][is_filled]
        columns: dict[str, Any] = {"known": np.bincount(rows, minlength=len(unit)) > 0}
        if self.kept.type == "string":
            columns |= {"value": data, "ends": np.bincount(rows, weights=fragments["size"], minlength=len(unit))}
        else:
            columns["value"] = np.zeros(len(unit), schema["value"].type)
            columns["value"][rows] = data.view(schema["value"].type)
        return Receipt({"values": write_shards(self.folder, schema, columns)})
