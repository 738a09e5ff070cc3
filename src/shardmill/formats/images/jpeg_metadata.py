"""A look at a JPEG's headers that takes microseconds, to find the photos that are upright as they are stored."""

import struct

_MARKER, _APP1, _START_OF_SCAN = 0xFF, 0xE1, 0xDA  # APP1 segments hold the EXIF and XMP data
_MARKERS_WITH_A_LENGTH = {*range(0xC0, 0xC8), 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE}
_EXIF = b"Exif\0\0"
_ORIENTATION, _ENTRY_BYTES = 0x0112, 12
_UPRIGHT = 3, 1, 1  # as an entry has it: its type is a short, it has one, and that is 1


def may_be_turned(jpeg: bytes) -> bool:
    """False only if no orientation but the upright one is stated. All that is unusual counts as true."""
    at = 2
    try:
        while True:
            first, marker, length = struct.unpack_from(">BBH", jpeg, at)
            if (first, marker) == (_MARKER, _START_OF_SCAN):
                return False
            if first != _MARKER or marker not in _MARKERS_WITH_A_LENGTH:
                return True
            if marker == _APP1 and _may_state_a_turn(jpeg[at + 4 : at + 2 + length]):
                return True
            at += 2 + length
    except struct.error:
        return True


def _may_state_a_turn(segment: bytes) -> bool:
    if not segment.startswith(_EXIF):
        return b"tiff:Orientation" in segment
    tiff = segment[len(_EXIF) :]
    order = "<" if tiff.startswith(b"II") else ">"
    [directory] = struct.unpack_from(f"{order}I", tiff, 4)
    [count] = struct.unpack_from(f"{order}H", tiff, directory)
    entries = (struct.unpack_from(f"{order}HHIH", tiff, directory + 2 + n * _ENTRY_BYTES) for n in range(count))
    return any(entry[0] == _ORIENTATION and entry[1:] != _UPRIGHT for entry in entries)
