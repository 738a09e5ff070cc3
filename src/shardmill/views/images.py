"""Finding a sample's images, and the page's sections on an index: a plot of sizes, and thumbnails with captions."""

import base64
import contextlib
import io
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.base.errors import DataError
from shardmill.formats.images.choice import image_fields
from shardmill.formats.images.decoding import Decoding, Size, describe_image, measure_image
from shardmill.formats.images.sizes import HEIGHT, WIDTH, ImageSizes, has_sizes
from shardmill.formats.rows.splits import Split
from shardmill.formats.tars.index import SIZE, TarIndex
from shardmill.formats.tars.members import CAPTION_EXTENSIONS, TEXT_EXTENSIONS, decode_member, extension_of
from shardmill.views.markup import escaped, evenly_among, shortened

_THUMBNAILS, _THUMBNAIL_SIDE, _CAPTION_CHARACTERS = 48, 128, 200
_MOST_OF_A_SAMPLE = 6  # thumbnails
_MOST_BYTES_TO_TRY = 8 << 20  # of a member whose ending does not say that it is an image
_PLOTTED_RANGES, _PLOTTED_IN_EACH = 40, 50
_PLOT_SIDE, _MARGIN = 340, 50


@dataclass
class _Thumbnail:
    label: str
    markup: str = "<p>no image</p>"
    size: Size | None = None
    caption: str = ""


def images_of(index: TarIndex, row: int) -> dict[str, int]:
    """A sample's images by their fields: the members with an image's ending, and any others with an image's bytes."""
    members = index.members_by_field(row)
    images = {field: members[field] for field in image_fields(members)}
    for field, member in members.items():
        may_be_one = (
            extension_of(field) not in TEXT_EXTENSIONS and index.members.values[member][SIZE] <= _MOST_BYTES_TO_TRY
        )
        if field not in images and may_be_one and describe_image(index.read_numbered(row, member)):
            images[field] = member
    return images


def image_sections(index: TarIndex, split: Split) -> Iterator[str]:
    rows = map(split.stored_row, evenly_among(len(split), _THUMBNAILS))
    thumbnails = [each for row in rows for each in _thumbnails(index, row)]
    if sizes := _annotated_sizes(index, split) or [each.size for each in thumbnails if each.size]:
        yield f"<h2>The sizes of {len(sizes):,} images</h2>"
        yield from _plot(Counter(sizes))
    yield "<h2>Some images</h2>"
    yield from _sheet(thumbnails)


def sheet_of(index: TarIndex, rows: list[int]) -> Iterator[str]:
    """The thumbnails of some samples, side by side."""
    return _sheet([each for row in rows for each in _thumbnails(index, row)])


def _sheet(thumbnails: list[_Thumbnail]) -> Iterator[str]:
    yield '<div class="sheet">'
    for each in thumbnails:
        label = f"{each.label}, {each.size[0]} x {each.size[1]}" if each.size else each.label
        caption = f"<strong>{escaped(label)}</strong>{escaped(each.caption)}"
        yield f"<figure>{each.markup}<figcaption>{caption}</figcaption></figure>"
    yield "</div>"


def _thumbnails(index: TarIndex, row: int) -> list[_Thumbnail]:
    """A thumbnail for each of a sample's images, or a placeholder that says why there is none."""
    key = index.key(row)
    try:
        caption, images = _caption(index, row), images_of(index, row)
    except DataError as error:
        return [_Thumbnail(key, markup=f"<p>{escaped(str(error))}</p>")]
    thumbnails = [
        _thumbnail(index, row, member, f"{key}.{field}" if len(images) > 1 else key)
        for field, member in list(images.items())[:_MOST_OF_A_SAMPLE]
    ] or [_Thumbnail(key)]
    thumbnails[0].caption = caption
    return thumbnails


def _thumbnail(index: TarIndex, row: int, member: int, label: str) -> _Thumbnail:
    try:
        data, side = index.read_numbered(row, member), (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)
        image, (width, height, is_sideways) = Decoding().decode(data, side), measure_image(data)
    except DataError as error:
        return _Thumbnail(label, markup=f"<p>{escaped(str(error))}</p>")
    image.thumbnail(side)
    image.save(jpeg := io.BytesIO(), "JPEG")
    markup = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
    return _Thumbnail(label, markup=markup, size=(height, width) if is_sideways else (width, height))


def _caption(index: TarIndex, row: int) -> str:
    """A sample's text, or else the `caption` in its JSON, or else its class."""
    for field, data in index.fields(row, (*CAPTION_EXTENSIONS, "json", "cls")).items():
        with contextlib.suppress(DataError, KeyError, TypeError):
            content = decode_member(field, data)
            found = content["caption"] if field == "json" else content
            if found not in (None, ""):
                return shortened(f"class {found}" if field == "cls" else str(found), _CAPTION_CHARACTERS)
    return ""


def _annotated_sizes(index: TarIndex, split: Split) -> list[Size]:
    """A sample of the stored image sizes. It takes ranges of rows, since each range of a remote index is a request."""
    attributes = index.dataset.manifest.attributes
    if not has_sizes(index.dataset):
        return []
    covered = split.rows_before(min(attributes[name].splits["train"].rows for name in (WIDTH, HEIGHT)))
    rows = np.unique(np.add.outer(evenly_among(covered, _PLOTTED_RANGES), np.arange(_PLOTTED_IN_EACH)))
    sizes = ImageSizes(index, upright=True)
    pairs = zip(*(sides.tolist() for sides in sizes.at(split.stored_rows(rows[rows < covered]))), strict=True)
    return [(round(width), round(height)) for width, height in pairs if 1 <= width < 2**31 and 1 <= height < 2**31]


def _plot(counts: Counter[Size]) -> Iterator[str]:
    """A scatter plot of width against height, on logarithmic axes. A dot's area grows with its count."""
    sides = [side for size in counts for side in size]
    low, high = min(sides).bit_length() - 1, max(sides).bit_length()  # the powers of two at the axes' ends
    far = _MARGIN + _PLOT_SIDE

    def place(width: float, height: float) -> tuple[float, float]:
        across, up = (_PLOT_SIDE * (math.log2(side) - low) / (high - low) for side in (width, height))
        return _MARGIN + across, far - up

    yield f'<svg viewBox="0 30 {far + 30} {far + 10}" role="img" aria-label="Widths and heights">'
    for side in (2**power for power in range(low, high + 1)):
        x, y = place(side, side)
        yield f'<line x1="{x:.0f}" x2="{x:.0f}" y1="{_MARGIN}" y2="{far}"/>'
        yield f'<line y1="{y:.0f}" y2="{y:.0f}" x1="{_MARGIN}" x2="{far}"/>'
        yield f'<text x="{x:.0f}" y="{far + 16}" text-anchor="middle">{side}</text>'
        yield f'<text x="{_MARGIN - 6}" y="{y + 4:.0f}" text-anchor="end">{side}</text>'
    middle = _MARGIN + _PLOT_SIDE // 2
    yield f'<text x="{middle}" y="{far + 34}" text-anchor="middle">width</text>'
    yield f'<text transform="translate(12 {middle}) rotate(-90)" text-anchor="middle">height</text>'
    for (width, height), count in counts.most_common():
        x, y = place(width, height)
        radius, title = 2 + 20 * math.sqrt(count / counts.total()), f"{width} x {height}: {count:,}"
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{radius:.1f}"><title>{title}</title></circle>'
    yield "</svg>"
