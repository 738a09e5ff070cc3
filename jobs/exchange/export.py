"""`export`: files are written out of sight, then moved into place."""

import os
from dataclasses import dataclass
from typing import Annotated

import msgspec

from shardmill.formats.dataset import Dataset
from shardmill.formats.digest import hash_json
from shardmill.formats.errors import DataError, listing
from shardmill.formats.folder import WORK, Folder
from shardmill.formats.output import Output
from shardmill.formats.storage import Source, kind_of, sync
from shardmill.jobs.exchange.layouts import ExportSettings, Layout, Part, lay_out
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.mode import Mode, Outcome
from shardmill.jobs.frame.runner import InlineRunner, Runner
from shardmill.jobs.frame.workers import Workers
from shardmill.jobs.rows.estimate import describe_sources

_RECORD = ".shardmill-export.json"


class ExportRecord(msgspec.Struct):
    """Lies beside an export, to tell its files from the user's."""

    content: str  # a hash of all in the dataset that shapes an export; empty while files are being moved
    options: ExportSettings
    sizes: dict[Annotated[str, msgspec.Meta(pattern=r"\A[^./][^/]*\Z")], int]

    def untouched(self, present: dict[str, int]) -> list[str]:
        """A file that has another size by now is someone else's."""
        return [n for n, size in self.sizes.items() if n in present and (present[n] == size or not self.content)]


def read_record(folder: Folder) -> ExportRecord | None:
    try:
        return msgspec.json.decode(folder.read(_RECORD) or b"", type=ExportRecord)
    except (msgspec.DecodeError, ValueError):
        return None


def _staged(name: str) -> str:
    return f"{WORK}/{name}.tmp"


@dataclass
class _WritePart:
    folder: Folder

    def __call__(self, part: Part) -> str:
        with self.folder.writing(_staged(part.name)) as file:
            part.write(file)
            file.flush()
            return Source.at(file.name).sha256() if part.hashed else ""


def export_dataset(dataset: Dataset, out: Folder, options: ExportSettings, runner: Runner, mode: Mode) -> Outcome:
    layout = lay_out(dataset, options)
    names = [*(part.name for part in layout.parts), *layout.describe({part.name: "" for part in layout.parts})]
    outcome = Outcome(units=len(layout.parts), files=[out / name for name in names])
    if mode.dry_run:
        size = sum(part.size for part in layout.parts)
        plan = describe_sources({dataset.folder.url: sum(file.size for file in dataset.files().values())})
        return Outcome("planned", len(layout.parts), plan=plan | {"estimated_output_bytes": size})
    # A new folder appears in one step. In one that exists, the old files go first, so that the two never mix.
    is_new = out.is_local and kind_of(out.url) is None and not os.path.islink(out.url)
    folder = Folder(f"{os.path.dirname(out.url)}/.{os.path.basename(out.url)}.partial") if is_new else out
    manifest = dataset.manifest
    content = [
        manifest.fingerprint,
        manifest.options,
        manifest.tokenizer,
        manifest.traits.is_index and manifest.sources,
    ]
    wanted = ExportRecord(hash_json(content), options, dict.fromkeys(names, 0))
    with Output(folder) as output, Workers(runner if layout.sharded else InlineRunner(), output, mode.quiet) as workers:
        present, old = folder.sizes(), read_record(folder)
        ours = old.untouched(present) if old else []
        if foreign := [name for name in names if name in present and name not in ours]:
            raise DataError(
                f"{out.url} has {listing(foreign)}, which shardmill did not write as it is now. Move it away."
            )
        same = old and (old.content, old.options) == (wanted.content, options)
        if old and same and old.sizes.items() <= present.items() and not (mode.overwrite or is_new):
            outcome.status, outcome.remarks = "unchanged", ["Nothing to do. This export has already been made."]
            return outcome
        if old and old.content and ours and not (same or mode.overwrite or is_new or out == dataset.folder):
            raise DataError(f"{out.url} already holds another export. Pass --overwrite to replace it.")
        _write_and_move(output, workers, layout, wanted, ours)
    if is_new:
        os.rename(folder.url, out.url)
    return outcome


def export_in_place(build: Build, options: ExportSettings | None) -> None:
    """After a job. An export that lies in a dataset follows it, or a trainer would go on reading the old content."""
    if build.mode.dry_run:
        return
    if options := options or (record.options if (record := read_record(build.folder)) else None):
        exported = export_dataset(
            Dataset.open(build.folder.url), build.folder, options, build.workers.runner, build.mode
        )
        build.outcome.files = exported.files
        if build.outcome.status == "unchanged" and exported.status != "unchanged":
            build.outcome.status, build.outcome.remarks = "written", ["Only the export was missing."]


def _write_and_move(
    output: Output, workers: Workers, layout: Layout, record: ExportRecord, old_names: list[str]
) -> None:
    folder = output.folder
    output.temporary += map(_staged, record.sizes)
    hashes = workers.run_all("export", _WritePart(folder), layout.parts)
    for name, data in layout.describe(dict(zip(map(str, layout.parts), hashes, strict=True))).items():
        folder.write(_staged(name), data)
    staged = folder.sizes(WORK)
    record.sizes = {name: staged[_staged(name)] for name in record.sizes}
    folder.write(
        _RECORD, msgspec.json.encode(ExportRecord("", record.options, dict.fromkeys(old_names, 0) | record.sizes))
    )
    folder.remove(reversed(old_names))
    for name in record.sizes:
        folder.rename(_staged(name), name)
    folder.write(_RECORD, msgspec.json.encode(record))
    if folder.is_local:
        sync(folder.url)
