"""`annotate` on an index: attributes from the samples' own members, of which only the needed ones are read.

Each attribute is known by its own source, so a command computes only those that are missing, and after an append only
their new rows. The three of `--images` are made together.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, listing, require
from shardmill.base.heartbeat import heartbeat
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute, ValueType
from shardmill.formats.images.choice import ANY, IF_NO_IMAGE, ImageChoice
from shardmill.formats.images.decoding import BadImage, measure_image
from shardmill.formats.images.settings import ImageSettings, record_of_sizes, settings_of_sizes
from shardmill.formats.images.sizes import HEIGHT, READABLE, SIDEWAYS, WIDTH
from shardmill.formats.table import write_shards, write_table
from shardmill.formats.table.digest import hash_json
from shardmill.formats.tars.index import FIELD, NONE, TarIndex
from shardmill.formats.tars.members import (
    JSON_EXTENSIONS,
    TEXT_EXTENSIONS,
    BadMember,
    decode_member,
    extension_of,
    member_and_path,
)
from shardmill.jobs.attach.attaching import Attaching, dataset_to_attach_to
from shardmill.jobs.attach.flags import write_flags
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.frame.stage import Receipt, shards_in
from shardmill.jobs.inputs.rows import MISSING, Unreadable, find_field
from shardmill.jobs.options import AnnotateOptions, ReadingOptions
from shardmill.jobs.rows.estimate import describe_sources
from shardmill.jobs.rows.kept import FieldMerge, FieldWriter, kept_as_text, parse_keep
from shardmill.jobs.rows.values import as_plain, spelled
from shardmill.jobs.stored.samples import SampleRange, name_samples, sample_ranges

_OF_IMAGES: dict[str, ValueType] = {WIDTH: "integer", HEIGHT: "integer", READABLE: "boolean"}
_UNIT_IMAGES, _UNIT_SAMPLES = 1 << 13, 1 << 15


@dataclass(frozen=True)
class _Kept:
    member: str
    path: str  # within its JSON, or empty for all of it
    first_row: int  # the attribute has the earlier ones
    as_text: bool

    def __str__(self) -> str:
        return f"{self.member}.{self.path}" if self.path else self.member


@dataclass(kw_only=True)
class _ReadMembers:
    index: TarIndex
    kept: dict[str, _Kept]
    first_image: int | None  # the first row to measure, if any
    choice: ImageChoice
    settings: ImageSettings
    skip_errors: bool

    def __call__(self, unit: SampleRange) -> Receipt:
        count, rows = unit.stop - unit.start, np.arange(unit.start, unit.stop)
        kept = {name: each for name, each in self.kept.items() if unit.start >= each.first_row}
        measures = self.first_image is not None and unit.start >= self.first_image
        images = self.choice.members_between(unit.start, unit.stop) if measures else np.full(count, NONE)

        values: dict[str, list[Any]] = {name: [MISSING] * count for name in kept}
        sizes = np.zeros((count, 3), np.int64)  # width, height, and whether it lies on its side
        bad = set()
        for place, member, data in self._contents(rows, {each.member for each in kept.values()}, images):
            if member is None:
                with contextlib.suppress(BadImage):
                    sizes[place] = measure_image(data)
            elif (found := self._values_in(unit.start + place, member, data, kept)) is None:
                bad.add(unit.start + place)
            else:
                for name, value in found.items():
                    values[name][place] = value

        receipt = Receipt(facts={"bad": Finding.of(np.array(list(bad), np.int64)), "lacking": {}})
        for name, own in values.items():
            writer = FieldWriter(self.index.dataset.folder, name, receipt)
            plain = as_plain(own)
            writer.append("train", list(map(spelled, plain)) if kept[name].as_text else plain, rows, are_cells=False)
            writer.finish()
            receipt.facts["lacking"][name] = sum(value is MISSING for value in own)
        if measures:
            self._write_sizes(sizes, receipt)
            receipt.facts["unreadable"] = Finding.of(rows[(images != NONE) & (sizes[:, 0] == 0)])
            receipt.facts["no image"] = int((images == NONE).sum())
        return receipt

    def _contents(self, rows: Array, wanted: set[str], images: Array) -> Iterator[tuple[int, str | None, bytes]]:
        """In the tar's order: each one's place among the rows, its field or None for an image, and its bytes."""
        places, members = self.index.members_of(rows, wanted)
        names = [self.index.field_names[id_] for id_ in self.index.members.values.take(members)[:, FIELD].tolist()]
        with_image = np.flatnonzero(images != NONE)
        places, members = np.append(places, with_image), np.append(members, images[with_image])
        order = np.argsort(members)
        for at, data in zip(order.tolist(), self.index.read_in_order(rows[places[order]], members[order]), strict=True):
            heartbeat.beat()
            yield int(places[at]), names[at] if at < len(names) else None, data

    def _values_in(self, row: int, member: str, data: bytes, kept: dict[str, _Kept]) -> dict[str, Any] | None:
        try:
            content = decode_member(member, data)
            own = {name: each.path for name, each in kept.items() if each.member == member}
            return {name: find_field(content, path) if path else content for name, path in own.items()}
        except (BadMember, Unreadable) as error:
            if self.skip_errors:
                return None
            raise DataError(f"{_place_of(self.index, row)}: {error}. With --skip-errors it gets null.") from None

    def _write_sizes(self, sizes: Array, receipt: Receipt) -> None:
        widths, heights, sideways = sizes.T
        if self.settings.upright:
            widths, heights = np.where(sideways, heights, widths), np.where(sideways, widths, heights)
        readable, folder = widths > 0, self.index.dataset.folder
        for name, side in ((WIDTH, widths), (HEIGHT, heights)):
            receipt.shards[name] = write_shards(folder, VALUE_COLUMNS["integer"], {"value": side, "known": readable})
        receipt.shards[READABLE] = write_flags(folder, readable)
        receipt.shards[SIDEWAYS] = write_flags(folder, sideways > 0)


def _place_of(index: TarIndex, row: int) -> str:
    return f"{index.tar_of(row).url}, sample {index.key(row)!r}"


def annotate_from_members(build: Build, options: AnnotateOptions) -> None:
    dataset = dataset_to_attach_to(build)
    require(dataset.manifest.traits.is_index, f"{build.folder.url} is no index of tars, so annotate needs --from.")
    index, keep = TarIndex(dataset, options.root), parse_keep(options.keep)
    sources = {name: _source_of(index, field) for name, field in keep.items()}
    for name in keep:
        require(
            not (options.images and name.lower() in _OF_IMAGES),
            f"--images makes the attribute {name!r} too. Give the other a name, as in --keep my_{name}={keep[name]}.",
        )
    attaching = partial(Attaching, build=build, dataset=dataset, kind=Attribute, title="annotate")
    as_text, settings = _names_kept_as_text(build, dataset, options), _image_settings(build, dataset, options)
    of_fields = [attaching(name=name, command=_keep_command(field, name in as_text)) for name, field in keep.items()]
    of_images = [attaching(name=name, command=_images_command(settings)) for name in _OF_IMAGES if options.images]
    of_fields = [each for each in of_fields if each.claim()]
    unfinished_of_images = [each for each in of_images if each.claim()]
    if not unfinished_of_images:
        of_images = []
    attachings = {each.name: each for each in (*of_fields, *of_images)}
    if not attachings:
        build.already_done()
        return
    if not all(each.outgrown for each in attachings.values()):
        _refuse_options_for_files(options)
    choice = ImageChoice.of(index, settings.image_field if of_images else ANY)
    build.expect_work(always=True)

    before: dict[str, Attribute | None] = {name: each.outgrown for name, each in attachings.items()}
    if len({_rows_in(before[each.name]) for each in of_images}) > 1:  # they cannot go on from one row
        before |= dict.fromkeys(_OF_IMAGES)
    work = _ReadMembers(
        index=index,
        kept={
            each.name: _Kept(*sources[each.name], _rows_in(before[each.name]), each.name in as_text)
            for each in of_fields
        },
        first_image=_rows_in(before[WIDTH]) if of_images else None,
        choice=choice,
        settings=settings,
        skip_errors=options.skip_errors,
    )
    first_row = min(map(_rows_in, before.values()))
    all_units = sample_ranges(index, _UNIT_IMAGES if of_images else _UNIT_SAMPLES)
    units = [unit for unit in all_units if unit.start >= first_row]
    if build.mode.dry_run:
        tars = (index.tar_of(unit.start) for unit in units)
        return build.planned(len(units), describe_sources({tar.url: tar.size for tar in tars}))

    identity = [dataset.manifest.fingerprint, work.kept, work.first_image, settings, choice.fields, work.skip_errors]
    receipts = list(build.receipts("read members", work, units, identity))
    attributes = {name: _kept_attribute(attachings[name], work, before[name], receipts) for name in work.kept}
    if of_images:
        measured = [receipt for receipt in receipts if WIDTH in receipt.shards]
        attributes |= _image_attributes(of_images, work, before, measured)
    if bad := Finding.among(receipts, "bad"):
        build.outcome.remarks.append(f"Null, since a member could not be decoded: {name_samples(index, bad)}.")
        build.outcome.findings["undecodable"] = bad.count
    next(iter(attachings.values())).commit_several(attributes)


def _keep_command(field: str, as_text: bool) -> list[object]:
    return ["member", field, "text"] if as_text else ["member", field]


def _images_command(settings: ImageSettings) -> list[object]:
    """Stored attributes hold its hash, and those of format version 2 have taken any image."""
    return ["images", settings.upright, *([] if settings.image_field == ANY else [settings.image_field])]


def _image_settings(build: Build, dataset: Dataset, options: AnnotateOptions) -> ImageSettings:
    """Flags that are left out mean what the sizes that are there were made with, or else today's defaults."""
    present = [dataset.manifest.attributes[name] for name in _OF_IMAGES if name in dataset.manifest.attributes]
    stored = None if build.mode.overwrite else next(filter(None, map(settings_of_sizes, present)), None)
    return (stored or ImageSettings()).but(upright=options.upright, image_field=options.image_field)


def _names_kept_as_text(build: Build, dataset: Dataset, options: AnnotateOptions) -> set[str]:
    """Those with `:text`, unless the attribute is there with the values' own types, as format version 2 stored it."""
    names, keep = set(kept_as_text(options.keep)), parse_keep(options.keep)
    for name in sorted(names & dataset.manifest.attributes.keys()):
        present = dataset.manifest.attributes[name]
        if present.command == hash_json(_keep_command(keep[name], as_text=False)) and not build.mode.overwrite:
            names.remove(name)
            if present.type != "string":
                build.outcome.remarks.append(f"{name!r} keeps its type, {present.type}. --overwrite makes it text.")
    return names


def _refuse_options_for_files(options: AnnotateOptions) -> None:
    given = [option.name for option in fields(ReadingOptions) if getattr(options, option.name) != option.default]
    require(
        not given,
        f"These go with --from: {', '.join('--' + name.replace('_', '-') for name in given)}. A tar's member is read "
        "as its extension says, and text as UTF-8.",
    )


def _source_of(index: TarIndex, field: str) -> tuple[str, str]:
    members = [name for name in index.dataset.manifest.fields if extension_of(name) in TEXT_EXTENSIONS]
    member, path = member_and_path(field, members) or ("", "")
    require(
        member and (not path or extension_of(member) in JSON_EXTENSIONS),
        f"--keep {field} names no member. Give a value in the JSON, as json.similarity, or a caption or class, as "
        f"txt. The samples have {listing(list(index.dataset.manifest.fields))}. For other files, see --from.",
    )
    return member, path


def _rows_in(attribute: Attribute | None) -> int:
    return attribute.splits["train"].rows if attribute else 0


def _kept_attribute(
    attaching: Attaching, work: _ReadMembers, before: Attribute | None, receipts: list[Receipt]
) -> Attribute:
    build, name, index = attaching.build, attaching.name, work.index
    kept, lacking = work.kept[name], 0
    merge = FieldMerge(build, name, str(kept), ["train"], before, kept.as_text)
    for receipt in receipts:
        if name in receipt.facts["lacking"]:
            merge.add(receipt, partial(_place_of, index))
            lacking += receipt.facts["lacking"][name]
    if lacking == len(index):
        build.discard_work()
        raise NothingToStore(f"No sample has {str(kept)!r}.{_names_in_the_first(index, kept.member)}")
    if lacking:
        build.outcome.remarks.append(f"Null, since they lack {str(kept)!r}: {lacking:,} samples.")
    build.outcome.findings.setdefault("lacking", {})[name] = lacking
    return merge.attribute(f"annotate --keep {kept}{':text' if kept.as_text else ''}", attaching.hashes)


def _names_in_the_first(index: TarIndex, member: str) -> str:
    with contextlib.suppress(KeyError, BadMember):
        if isinstance(content := decode_member(member, index.fields(0, [member])[member]), dict):
            return f" The first one's {member} has {listing(list(content), 30)}."
    return ""


def _image_attributes(
    attachings: list[Attaching], work: _ReadMembers, before: dict[str, Attribute | None], receipts: list[Receipt]
) -> dict[str, Attribute]:
    build, attributes = attachings[0].build, {}
    for attaching in attachings:
        name, type_, old = attaching.name, _OF_IMAGES[attaching.name], before[attaching.name]
        old_values = old.splits["train"] if old else None
        values = write_table(build.folder, VALUE_COLUMNS[type_], shards_in(receipts, name), old_values)
        attributes[name] = Attribute(
            type=type_, splits={"train": values}, **record_of_sizes(work.settings), **attaching.hashes
        )
        if name == WIDTH:
            old_sideways = old.evidence[SIDEWAYS] if old else None
            sideways = write_table(build.folder, VALUE_COLUMNS["boolean"], shards_in(receipts, SIDEWAYS), old_sideways)
            attributes[name].evidence = {SIDEWAYS: sideways}

    unreadable = Finding.among(receipts, "unreadable")
    imageless = sum(receipt.facts["no image"] for receipt in receipts)
    if unreadable:
        build.outcome.remarks.append(f"Images that cannot be read: {name_samples(work.index, unreadable)}.")
    if imageless:
        advice = f" {IF_NO_IMAGE}" if work.settings.image_field is None else ""
        build.outcome.remarks.append(
            f"Samples without an image, which are not `readable` either: {imageless:,}.{advice}"
        )
    build.outcome.findings |= {"unreadable": unreadable.count, "without_image": imageless}
    return attributes
