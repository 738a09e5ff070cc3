"""The options of the commands for tars of images: `index`, `bank` and `embed`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from shardmill.base.errors import require
from shardmill.jobs.options.common import (
    BANK_NAME,
    BY_FOLDER,
    IMAGE_FIELD,
    OUTPUT,
    READING,
    REMOTE_CODE,
    RESOLVED,
    ROOT,
    RUN,
    UPRIGHT,
    AppendableOptions,
    JobOptions,
    Precision,
)
from shardmill.jobs.options.declaration import Flag, argument
from shardmill.storage.location import Location

VectorType = Literal["float32", "float16"]


@dataclass(frozen=True)
class IndexOptions(AppendableOptions):
    """Index WebDataset tars: files, folders, globs, brace ranges."""

    EXAMPLE = "'tars/{00000..00099}.tar' --out index"
    tars: Annotated[Location | Sequence[Location], argument("TARS...")]


@dataclass(frozen=True)
class BankOptions(JobOptions):
    """Attach vectors from files to an index. The files may be .pt, Parquet, .npz or .npy."""

    EXAMPLE = "index features --name teacher"
    index: Annotated[Location, argument("INDEX")]
    files: Annotated[Location | Sequence[Location], argument("FILES...")]
    _: KW_ONLY
    name: Annotated[str, BANK_NAME]
    key_field: Annotated[str | None, Flag(READING, "Join by this field of each sample, not its key.", "json.F")] = None
    key_column: Annotated[str | None, Flag(READING, "The column or array with the keys.", "C")] = None
    vector_column: Annotated[str | None, Flag(READING, "The column or array with the vectors.", "C")] = None
    by_folder: Annotated[bool, BY_FOLDER] = False
    expect_files: Annotated[int | None, Flag(READING, "Fail unless there are N files.", "N", RUN)] = None
    root: Annotated[Location | None, ROOT] = None


@dataclass(frozen=True)
class EmbedOptions(JobOptions):
    """Compute a bank with a vision or CLIP-style model."""

    EXAMPLE = "index --model facebook/dinov2-small --name dino"
    index: Annotated[Location, argument("INDEX")]
    _: KW_ONLY
    model: Annotated[Location, Flag("Model", "The model's Hub name or folder.", "NAME", RESOLVED)]
    name: Annotated[str, BANK_NAME]
    dtype: Annotated[VectorType, Flag(OUTPUT, "Store the vectors in this type.")] = "float32"
    batch_size: Annotated[int, Flag("Model", "Give the model N images at once.", "N", RUN)] = 32
    precision: Annotated[
        Precision,
        Flag("Model", "Compute in this type. auto is bfloat16 on a GPU that has it, float16 on others, else float32."),
    ] = "auto"
    # Where these three are None, a bank that is there already goes on with its own settings.
    image_field: Annotated[str | None, IMAGE_FIELD] = None
    upright: Annotated[bool | None, UPRIGHT] = None
    background: Annotated[
        str | Sequence[int] | None,
        Flag("Images", "Fill what is transparent, as with '#808080'. none drops alpha.  [default: white]", "COLOUR"),
    ] = None
    decoders: Annotated[
        int | None, Flag("Images", "Decode on N threads for each worker.  [default: up to 16 for a GPU]", "N", RUN)
    ] = None
    trust_remote_code: Annotated[bool, REMOTE_CODE] = False
    root: Annotated[Location | None, ROOT] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.batch_size > 0, "--batch-size must be positive.")
        require(self.decoders is None or self.decoders > 0, "--decoders must be positive.")
