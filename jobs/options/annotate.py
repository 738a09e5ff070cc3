"""The options of `annotate`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from shardmill.base.errors import require
from shardmill.jobs.options.common import (
    BY_FOLDER,
    DIR,
    IMAGE_FIELD,
    KEEP,
    RESOLVED,
    ROOT,
    UPRIGHT,
    Inputs,
    JobOptions,
)
from shardmill.jobs.options.declaration import Flag, as_list
from shardmill.jobs.options.reading import ReadingOptions
from shardmill.storage.location import Location


@dataclass(frozen=True)
class AnnotateOptions(ReadingOptions, JobOptions):
    """Store attributes from other files, or from tars. A sample's field is named as in json.similarity or txt."""

    EXAMPLE = "web --from scores.parquet --on url --keep quality"
    path: Annotated[Location, DIR]
    _: KW_ONLY
    from_: Annotated[Inputs, Flag("Other files", "The files, folders or globs to join.", "FILE...", RESOLVED)] = ()
    on: Annotated[
        str | None,
        Flag(
            "Other files",
            "The files' key. It is matched with the attribute of the same name, or with a tar sample's key.  "
            "[default for an index: key]",
            "[NAME=]FIELD",
        ),
    ] = None
    keep: Annotated[str | Sequence[str], KEEP] = ()
    by_folder: Annotated[bool, BY_FOLDER] = False
    images: Annotated[bool, Flag("Images", "Store each image's width, its height and whether it decodes.")] = False
    # Where these two are None, sizes that are there already go on with their own settings.
    image_field: Annotated[str | None, IMAGE_FIELD] = None
    upright: Annotated[bool | None, UPRIGHT] = None
    root: Annotated[Location | None, ROOT] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.keep or self.images, "Name the fields to take with --keep, or pass --images for an index.")
        has_no_image_options = not self.upright and self.image_field is None
        require(self.images or has_no_image_options, "--upright and --image-field go with --images.")
        if self.joins_files:
            require(not self.images, "--images reads the tars, and --from other files. Give each a command of its own.")
        else:
            require(self.on is None and not self.by_folder, "--on and --by-folder go with --from.")

    @property
    def joins_files(self) -> bool:
        return self.from_ is not None and bool(as_list(self.from_))
