"""`export`: write a dataset in another tool's format.

A trainer reads whatever files it finds, so it must never find half an export, or a mix of two. Files are therefore
staged under hidden names and moved into place at the end. An export inside its dataset's folder is renewed after each
job that changes the dataset.
"""

import os
from collections import Counter
from typing import Any

import msgspec

from shardmill.base.errors import Conflict, DamagedData, DataError, listing
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.manifest import Manifest
from shardmill.formats.table import Table
from shardmill.formats.table.digest import hash_json
from shardmill.jobs.export import staging
from shardmill.jobs.export.columns import attributes_in
from shardmill.jobs.export.contents import count_contents, describe_contents
from shardmill.jobs.export.layouts import lay_out, splits_to_export
from shardmill.jobs.export.outputs import ExportLayout
from shardmill.jobs.export.staging import StagedFile, stage_bytes, stage_outputs
from shardmill.jobs.frame.build import Build
from shardmill.jobs.frame.export_record import EXPORT_RECORD, ExportRecord, read_record
from shardmill.jobs.frame.in_a_recipe import InARecipe
from shardmill.jobs.frame.outcome import Outcome, describe_sources
from shardmill.jobs.frame.request import Request
from shardmill.jobs.frame.runner import Runner
from shardmill.jobs.options import ExportSettings, JobOptions, as_list
from shardmill.jobs.options.exchange import TABLE_FORMATS
from shardmill.storage.files import kind_of, sync
from shardmill.storage.folder import Folder

JOB = "export"
_MADE = "This export has already been made."


def export_dataset(
    dataset: Dataset, out: Folder, options: ExportSettings, runner: Runner, running: JobOptions
) -> Outcome:
    """Write the export into `out`, unless it is there already."""
    layout = lay_out(dataset, options)
    size = sum(output.size for output in layout.outputs)
    if running.dry_run:
        if not running.overwrite and _is_there(out, _record_of(dataset, options, out), _names_in(layout), dataset):
            return Outcome(status="unchanged", remarks=[f"Nothing to do. {_MADE}"])
        plan = describe_sources({dataset.folder.url: sum(file.size for file in dataset.files().values())})
        plan["estimated_output_bytes"] = size
        return Outcome(status="planned", units=len(layout.outputs), plan=plan, remarks=layout.remarks)
    # A new folder appears in one step. In one that exists, the old files go first, so that the two never mix.
    is_new = out.is_local and kind_of(out.url) is None and not os.path.islink(out.url)
    folder = Folder(f"{os.path.dirname(out.url)}/.{os.path.basename(out.url)}.partial") if is_new else out
    build = Build(folder, runner, running, JOB)
    if not (layout.sharded or layout.needs_much_memory) and size <= staging.CHUNK_BYTES:
        build.work_here()
    with build.running(on_a_dataset=False):
        _write_export(build, dataset, layout, options, out)
    if is_new:
        os.rename(folder.url, out.url)
    build.outcome.remarks += layout.remarks
    return build.outcome


def report_contents(outcome: Outcome, dataset: Dataset, options: ExportSettings) -> None:
    """Add to an export's outcome what each of its splits holds."""
    splits = splits_to_export(dataset, options)
    contents = {name: count_contents(split, splits) for name, split in splits.items()}
    outcome.findings = {"splits": contents}
    outcome.remarks += [describe_contents(*each, dataset.manifest.traits.rows_name) for each in contents.items()]


def _content_hash(dataset: Dataset, options: ExportSettings) -> str:
    """A hash of all in the dataset that shapes this export. Records hold it, to know the export again."""
    manifest = dataset.manifest
    # An index's export names its tars. Version 1 knew no `flat_shards`.
    tars = manifest.traits.is_index and _table_fields(manifest.sources, "flat_shards")
    content = [manifest.fingerprint, manifest.options, manifest.tokenizer, tars]
    content += [split.content for split in splits_to_export(dataset, options).values() if split.selection]
    if options.format in TABLE_FORMATS:
        content.append({name: _attribute_content(manifest, name) for name in attributes_in(dataset, options)})
    return hash_json(content)


def _attribute_content(manifest: Manifest, name: str) -> object:
    """What tells a column's values from any others, given the rows."""
    if attribute := manifest.attributes.get(name):
        return {split: _table_fields(table) for split, table in attribute.splits.items()}
    if selection := manifest.selections.get(name):
        return selection.content
    return name == "source" and _table_fields(manifest.sources)


def _table_fields(table: Table, *left_out: str) -> dict[str, Any]:
    """A table's description without its checksums, since adding those to a dataset changes no export."""
    return {name: value for name, value in msgspec.to_builtins(table).items() if name not in ("extras", *left_out)}


def _names_in(layout: ExportLayout) -> list[str]:
    names = [output.name for output in layout.outputs]
    return [*names, *layout.describe(dict.fromkeys(names, ""))]


def _record_of(dataset: Dataset, options: ExportSettings, out: Folder) -> ExportRecord:
    """The record that an export will have, without its files."""
    way = dataset.folder.url
    if dataset.folder.is_local and out.is_local:  # so that the two can move together
        way = os.path.relpath(way, out.url)
    return ExportRecord(_content_hash(dataset, options), options, {}, way if InARecipe.current() else "")


def _is_there(out: Folder, new: ExportRecord, names: list[str], dataset: Dataset) -> bool:
    """Whether a folder has this export, whole. Raises if it has another one, unless that is to follow its dataset."""
    if (old := read_record(out)) is None:
        return False
    ours, has_these_options = old.untouched(out.sizes()), old.options.shaping() == new.options.shaping()
    if has_these_options and old.content == new.content:
        return set(ours) == set(names)
    follows = out == dataset.folder or (has_these_options and old.recipe_dataset == new.recipe_dataset != "")
    if old.content and ours and not follows:
        raise Conflict(f"{out.url} already holds another export.")
    return False


def _write_export(build: Build, dataset: Dataset, layout: ExportLayout, options: ExportSettings, out: Folder) -> None:
    """One export's way into its folder: the checks of what is there, the staging, and the move."""
    names, record = _names_in(layout), _record_of(dataset, options, out)
    named = options.shaping() | {"content": record.content, "files": names}
    build.name(Request(title=f"export --format {options.format}", kind=dataset.manifest.kind, options=named))
    build.outcome.units = len(layout.outputs)
    build.outcome.files = [out / name for name in names]

    present, old = build.folder.sizes(), read_record(build.folder)
    ours = old.untouched(present) if old else []
    _refuse_foreign_files(out, names, present, ours)
    if not build.options.overwrite and build.folder == out and _is_there(out, record, names, dataset):
        build.discard_work()
        build.nothing_to_do(_MADE)
        return
    _move_into_place(build.folder, _stage(build, layout), record, old_names=ours)
    build.discard_work()


def _stage(build: Build, layout: ExportLayout) -> dict[str, StagedFile]:
    try:
        if layout.survey:
            layout.survey(build)
        files = stage_outputs(build, layout.outputs)
    except DamagedData:
        raise
    except DataError:  # the format cannot hold this dataset, so there is nothing to resume
        build.workers.runner.close()
        build.discard_work()
        raise
    build.outcome.remarks += layout.remarks_on(sum((file.counts for file in files.values()), Counter()))
    described = layout.describe({name: file.sha256 for name, file in files.items()})
    return files | {name: stage_bytes(build, name, data) for name, data in described.items()}


def _move_into_place(folder: Folder, files: dict[str, StagedFile], record: ExportRecord, old_names: list[str]) -> None:
    sizes = {name: file.size for name, file in files.items()}
    while_moving = msgspec.structs.replace(record, content="", sizes=dict.fromkeys(old_names, 0) | sizes)
    folder.write(EXPORT_RECORD, msgspec.json.encode(while_moving))
    folder.remove(reversed(old_names))
    for name, file in files.items():
        folder.join(file.names, name)
    folder.write(EXPORT_RECORD, msgspec.json.encode(msgspec.structs.replace(record, sizes=sizes)))
    if folder.is_local:
        sync(folder.url)


def check_export_in_place(build: Build, options: ExportSettings | None) -> None:
    """Before a job changes a dataset's rows, raise if the export in the dataset's folder could not follow them."""
    if not (build.existing and (record := read_record(build.folder))):
        return
    present = build.folder.sizes()
    ours = record.untouched(present)
    _refuse_foreign_files(build.folder, list(record.sizes), present, ours)
    lost = _lost_selections(build.existing, options or record.options)
    if lost and ours:
        raise DataError(
            f"The export in {build.folder.url} is of the selection {listing(lost)}, which has been dropped, so it "
            "could not follow the rows. Nothing was changed. Make the selection again, export something else there, "
            f"or move {listing(ours)} away."
        )


def _refuse_foreign_files(out: Folder, names: list[str], present: dict[str, int], ours: list[str]) -> None:
    if foreign := [name for name in names if name in present and name not in ours]:
        raise DataError(f"{out.url} has {listing(foreign)}, which shardmill did not write as it is now. Move it away.")


def export_in_place(build: Build, options: ExportSettings | None) -> None:
    """After a job, renew the export in the dataset's folder, or a trainer would go on reading the old content."""
    if build.options.dry_run:
        return
    if options:
        _renew(build, options)
    elif record := read_record(build.folder):
        try:
            if not _lost_selections(Dataset.open(build.folder.url), record.options):  # else no row has changed
                _renew(build, record.options)
        except DataError as error:  # the job itself has succeeded
            _remove_stale_export(build, record, error)
            if isinstance(error, DamagedData):
                raise


def _renew(build: Build, options: ExportSettings) -> None:
    exported = export_dataset(
        Dataset.open(build.folder.url), build.folder, options, build.workers.runner, build.options
    )
    build.outcome.files = exported.files
    if build.outcome.status == "unchanged" and exported.status != "unchanged":
        build.outcome.status, build.outcome.remarks = "written", ["Only the export was missing."]


def _lost_selections(dataset: Dataset, options: ExportSettings) -> list[str]:
    names = (given.rpartition("=")[2] for given in as_list(options.split))
    return [name for name in names if name not in (*dataset.manifest.splits, *dataset.manifest.selections)]


def _remove_stale_export(build: Build, record: ExportRecord, cause: DataError) -> None:
    """Delete the export's files. Its record stays, so that a later job makes the export again if it can."""
    stale = record.untouched(build.folder.sizes())
    build.folder.remove(stale)
    removed = f"Its old files, {listing(stale, 3)}, are deleted. " if stale else ""
    build.outcome.remarks.append(f"The export in this folder cannot be renewed. {removed}The cause: {cause}")
