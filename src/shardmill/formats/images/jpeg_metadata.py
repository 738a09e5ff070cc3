"""A quick test that a JPEG has no orientation to apply.

Pillow can tell, but opening a JPEG with it adds a quarter to the time that simplejpeg needs to decode a small photo.
This walks the JPEG's segments in microseconds. It only ever rules an orientation out, and leaves the rest to Pillow.
"""

import struct

_MARKER, _APP1, _START_OF_SCAN = 0xFF, 0xE1, 0xDA  # APP1 segments hold the EXIF and XMP data
_MARKERS_WITH_A_LENGTH = {*range(0xC0, 0xC8), 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE}
_EXIF = b"Exif\0\0"
_ORIENTATION, _ENTRY_BYTES = 0x0112, 12
_UPRIGHT = 3, 1, 1  # the type (short), count and value of an EXIF entry that says "upright"


def may_need_transposing(jpeg: bytes) -> bool:
    """False only if the JPEG states no orientation but the upright one. Anything unusual in it gives True."""
    at = 2
    try:
        while True:
            first, marker, length = struct.unpack_from(">BBH", jpeg, at)
            if (first, marker) == (_MARKER, _START_OF_SCAN):
                return False
            if first != _MARKER or marker not in _MARKERS_WITH_A_LENGTH:
                return True
            if marker == _APP1 and _may_state_an_orientation(jpeg[at + 4 : at + 2 + length]):
                return True
            at += 2 + length
    except struct.error:
        return True


def _may_state_an_orientation(segment: bytes) -> bool:
    """Whether an APP1 segment is XMP with any orientation, or EXIF with another than the upright one."""
    if not segment.startswith(_EXIF):
        return b"tiff:Orientation" in segment
    tiff = segment[len(_EXIF) :]
    order = "<" if tiff.startswith(b"II") else ">"
    [directory] = struct.unpack_from(f"{order}I", tiff, 4)
    [count] = struct.unpack_from(f"{order}H", tiff, directory)
    entries = (struct.unpack_from(f"{order}HHIH", tiff, directory + 2 + n * _ENTRY_BYTES) for n in range(count))
    return any(entry[0] == _ORIENTATION and entry[1:] != _UPRIGHT for entry in entries)
