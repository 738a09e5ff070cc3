"""`annotate` on an index: attributes from the samples' own members, of which only the needed ones are read.

Each attribute has options of its own, so a command computes only those that are missing, and after an append only their
new rows.
"""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import DataError, listing, require
from shardmill.formats.dataset import Dataset
from shardmill.formats.dataset.attachments import VALUE_COLUMNS, Attribute, ValueType
from shardmill.formats.images.choice import IF_NO_IMAGE, ImageChoice
from shardmill.formats.images.decoding import BadImage, measure_image
from shardmill.formats.images.settings import ImageSettings, record_of_sizes, settings_of_sizes
from shardmill.formats.images.sizes import HEIGHT, READABLE, SIDEWAYS, WIDTH
from shardmill.formats.rows.attributes import Values
from shardmill.formats.table import Schema
from shardmill.formats.tars.index import NONE, TarIndex
from shardmill.formats.tars.members import (
    JSON_EXTENSIONS,
    TEXT_EXTENSIONS,
    BadMember,
    decode_member,
    extension_of,
    member_and_path,
)
from shardmill.jobs.attach.attaching import PendingAttachment, dataset_to_attach_to
from shardmill.jobs.attach.columns import attach_attributes
from shardmill.jobs.attach.processor import BatchProcessor, Findings, Inferred, Result
from shardmill.jobs.frame.build import Build, NothingToStore
from shardmill.jobs.frame.findings import Finding
from shardmill.jobs.inputs.rows import MISSING, Unreadable, find_field
from shardmill.jobs.options import AnnotateOptions
from shardmill.jobs.rows.kept import kept_as_text, parse_keep
from shardmill.jobs.rows.values import as_plain, scalar_as_text
from shardmill.jobs.stored.samples import Member, SampleReader, SampleRows, name_samples
from shardmill.storage.location import Location

_OF_IMAGES: dict[str, ValueType] = {WIDTH: "integer", HEIGHT: "integer", READABLE: "boolean"}
_UNIT_IMAGES, _UNIT_SAMPLES = 1 << 13, 1 << 15


def annotate_from_members(build: Build, options: AnnotateOptions) -> None:
    dataset = dataset_to_attach_to(build)
    require(dataset.manifest.traits.is_index, f"{build.folder.url} is no index of tars, so annotate needs --from.")
    index, keep, as_text = TarIndex(dataset, options.root), parse_keep(options.keep), kept_as_text(options.keep)
    pending, types = [], dict[str, ValueType | Inferred]()
    for name, field in keep.items():
        require(
            not (options.images and name.lower() in _OF_IMAGES),
            f"--images makes the attribute {name!r} too. Give the other a name, as in --keep my_{name}={field}.",
        )
        shaping = {"field": field, "as_text": name in as_text}
        pending.append(PendingAttachment(build, dataset, name, Attribute, "annotate --keep", shaping))
        types[name] = Inferred(field, name in as_text)
    images = _image_settings(build, dataset, options)
    if options.images:
        shaping = {"upright": images.upright, "image_field": images.image_field}
        pending += [
            PendingAttachment(build, dataset, name, Attribute, "annotate --images", shaping) for name in _OF_IMAGES
        ]
        types |= _OF_IMAGES
    processor = _ReadMembers(
        attributes=types,
        index=index,
        root=options.root,
        sources={name: _source_of(index, field) for name, field in keep.items()},
        images=images,
        skip_errors=options.skip_errors,
    )
    attach_attributes("read members", pending, processor)


@dataclass(kw_only=True)
class _ReadMembers(BatchProcessor):
    """Takes values from the samples' JSON and text members, and measures their images."""

    index: TarIndex
    root: Location | None
    sources: dict[str, tuple[str, str]]  # for each attribute of `--keep`: a member, and a path within its JSON or none
    images: ImageSettings
    skip_errors: bool

    @property
    def _kept(self) -> dict[str, Inferred]:
        return {name: type_ for name, type_ in self.attributes.items() if isinstance(type_, Inferred)}

    @cached_property
    def _choice(self) -> ImageChoice | None:
        """Which member is each sample's image, if any attribute needs the images."""
        needs_images = len(self._kept) < len(self.attributes)
        return ImageChoice.of(self.index, self.images.image_field) if needs_images else None

    def reader(self, dataset: Dataset, split: str) -> SampleReader:
        return SampleReader(dataset, split, self.root, _UNIT_IMAGES if self._choice else _UNIT_SAMPLES)

    def evidence_of(self, attribute: str) -> dict[str, Schema]:
        return {SIDEWAYS: VALUE_COLUMNS["boolean"]} if attribute == WIDTH and WIDTH not in self._kept else {}

    def settings(self) -> object:
        return [self.sources, self.images, self._choice and self._choice.fields, self.skip_errors]

    def __call__(self, rows: SampleRows) -> Result:
        images = self._choice.members(rows.numbers) if self._choice else np.full(len(rows), NONE)
        kept: dict[str, list[Any]] = {name: [MISSING] * len(rows) for name in self._kept}
        sizes = np.zeros((len(rows), 3), np.int64)  # width, height, and whether the image lies on its side
        is_undecodable = np.zeros(len(rows), bool)
        for member in rows.read({self.sources[name][0] for name in kept}, images):
            if member.field is None:
                with contextlib.suppress(BadImage):
                    sizes[member.place] = measure_image(member.data)
                continue
            try:
                for name, value in self._values_in(member).items():
                    kept[name][member.place] = value
            except (BadMember, Unreadable) as error:
                if not self.skip_errors:
                    place = rows.reader.place_of(int(rows.numbers[member.place]))
                    raise DataError(f"{place}: {error}. With --skip-errors it gets null.") from None
                is_undecodable[member.place] = True

        values: dict[str, Any] = self._size_attributes(sizes)
        findings = {
            "undecodable": Finding.of(rows.numbers[is_undecodable]),
            "unreadable": Finding.of(rows.numbers[(images != NONE) & ~values[READABLE]]),
            "without image": Finding.of(rows.numbers[images == NONE]),
        }
        for name, own in kept.items():
            values[name] = list(map(scalar_as_text, as_plain(own))) if self._kept[name].as_text else as_plain(own)
            findings[f"lacking {name}"] = Finding(sum(value is MISSING for value in own))
        return Result(values, {SIDEWAYS: Values.of("boolean", sizes[:, 2] > 0).columns}, findings)

    def _values_in(self, member: Member) -> dict[str, Any]:
        """The values of the attributes that come from this member."""
        content = decode_member(str(member.field), member.data)
        paths = {name: path for name, (field, path) in self.sources.items() if field == member.field}
        return {
            name: find_field(content, path) if path else content
            for name, path in paths.items()
            if name in self.attributes
        }

    def _size_attributes(self, sizes: Array) -> dict[str, Array]:
        widths, heights, sideways = sizes.T
        if self.images.upright:
            widths, heights = np.where(sideways, heights, widths), np.where(sideways, widths, heights)
        readable = widths > 0
        masked = np.ma.masked_array([widths, heights], [~readable, ~readable])  # type: ignore[no-untyped-call]
        return {WIDTH: masked[0], HEIGHT: masked[1], READABLE: readable}

    def finish(self, build: Build, attributes: dict[str, Attribute], findings: Findings) -> None:
        remarks, reported = build.outcome.remarks, build.outcome.findings
        for name, kept in self._kept.items():
            attributes[name].made_from += f" {kept.source}{':text' if kept.as_text else ''}"
            if (lacking := findings[f"lacking {name}"].count) == len(self.index):
                build.discard_work()
                first_names = _names_in_the_first(self.index, self.sources[name][0])
                raise NothingToStore(f"No sample has {kept.source!r}.{first_names}")
            if lacking:
                remarks.append(f"Null, since they lack {kept.source!r}: {lacking:,} samples.")
            reported.setdefault("lacking", {})[name] = lacking
        if self._choice:
            for name in attributes.keys() - self._kept.keys():
                attributes[name] = msgspec.structs.replace(attributes[name], **record_of_sizes(self.images))
            unreadable, imageless = findings["unreadable"], findings["without image"].count
            if unreadable:
                remarks.append(f"Images that cannot be read: {name_samples(self.index, unreadable)}.")
            if imageless:
                advice = f" {IF_NO_IMAGE}" if self.images.image_field is None else ""
                remarks.append(f"Samples without an image, which are not `readable` either: {imageless:,}.{advice}")
            reported |= {"unreadable": unreadable.count, "without_image": imageless}
        if undecodable := findings["undecodable"]:
            remarks.append(f"Null, since a member could not be decoded: {name_samples(self.index, undecodable)}.")
            reported["undecodable"] = undecodable.count


def _image_settings(build: Build, dataset: Dataset, options: AnnotateOptions) -> ImageSettings:
    """Flags that are left out mean what the sizes that are there were made with, or else today's defaults."""
    present = [dataset.manifest.attributes[name] for name in _OF_IMAGES if name in dataset.manifest.attributes]
    stored = None if build.options.overwrite else next(filter(None, map(settings_of_sizes, present)), None)
    return (stored or ImageSettings()).with_arguments(upright=options.upright, image_field=options.image_field)


def _source_of(index: TarIndex, field: str) -> tuple[str, str]:
    """The member that a field of `--keep` names, and the path within its JSON, which is empty for all of it."""
    members = [name for name in index.dataset.manifest.fields if extension_of(name) in TEXT_EXTENSIONS]
    member, path = member_and_path(field, members) or ("", "")
    require(
        member and (not path or extension_of(member) in JSON_EXTENSIONS),
        f"--keep {field} names no member. Give a value in the JSON, as json.similarity, or a caption or class, as "
        f"txt. The samples have {listing(list(index.dataset.manifest.fields))}. For other files, see --from.",
    )
    return member, path


def _names_in_the_first(index: TarIndex, member: str) -> str:
    with contextlib.suppress(KeyError, BadMember):
        if isinstance(content := decode_member(member, index.fields(0, [member])[member]), dict):
            return f" The first one's {member} has {listing(list(content), 30)}."
    return ""
