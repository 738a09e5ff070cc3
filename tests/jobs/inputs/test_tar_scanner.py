import gzip
import io
import random
import subprocess
import tarfile

import pytest
import webdataset

from shardmill.jobs.inputs.rows import Unreadable
from shardmill.jobs.inputs.tar_scanner import scan
from tests.helpers import write_tar

LONG = ["d" * 100 + f"/{letter * 25}.jpg" for letter in "ab"]
MEMBERS = [("a.jpg", b"x" * 700), ("é.txt", b""), (LONG[0], b"y" * 512), (LONG[1], b"z")]


def scanned(data):
    found = scan(lambda size, offset: data[offset : offset + size], len(data))
    return [
        (name.decode(errors="surrogateescape"), *place[1:3])
        for name, place in zip(found.names, found.places, strict=True)
    ]


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as tar:
        return [(member.name, member.offset_data, member.size) for member in tar if member.isreg()]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_members_are_tarfiles_also_when_concatenated(tmp_path, format):
    data = write_tar(tmp_path / "a.tar", MEMBERS, format).read_bytes()
    assert [name for name, *_ in scanned(data)] == [name for name, _ in MEMBERS]
    assert scanned(data * 2) == by_tarfile(data * 2)


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar", "oldgnu"])
def test_gnu_tars_output(tmp_path, format):
    for name, data in MEMBERS:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    (tmp_path / "link.jpg").symlink_to("a.jpg" if format == "ustar" else LONG[0])
    names = ["link.jpg", *(name for name, _ in MEMBERS)]
    data = subprocess.run(
        ["tar", f"--format={format}", "-cf", "-", *names], cwd=tmp_path, capture_output=True, check=True
    ).stdout
    assert [(name, data[at : at + size]) for name, at, size in scanned(data)] == MEMBERS


def test_the_webdataset_writers_output(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for n in range(5000):
            writer.write({"__key__": f"{n}", "txt": "x" * (n % 600)})
    data = (tmp_path / "a.tar").read_bytes()
    assert scanned(data) == by_tarfile(data)


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_a_member_over_8_gib(format):
    big, after = tarfile.TarInfo("big.bin"), tarfile.TarInfo("after.txt")
    big.size = 9 << 30
    head, tail = big.tobuf(format), after.tobuf(format) + bytes(1024)
    end = len(head) + big.size

    def read(size, offset):
        return (head[offset:] + bytes(size))[:size] if offset < end else tail[offset - end :][:size]

    assert [place[1:3] for place in scan(read, end + len(tail)).places] == [(len(head), 9 << 30), (end + 512, 0)]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_every_cut_is_refused_with_an_offset(tmp_path, format):
    data = write_tar(tmp_path / "a.tar", MEMBERS, format, mtime=1.5 if format == tarfile.PAX_FORMAT else 1).read_bytes()
    for size in range(0, by_tarfile(data)[-1][1] + 512 + 1024, 64):
        with pytest.raises(Unreadable, match=r"byte [\d,]+.*incomplete"):
            scanned(data[:size])


def test_mutations_never_give_a_wrong_offset(tmp_path):
    rng, refused = random.Random(0), 0
    for format in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT):
        data = write_tar(
            tmp_path / "a.tar", MEMBERS, format, mtime=1.5 if format == tarfile.PAX_FORMAT else 1
        ).read_bytes()
        right = scanned(data)
        for _ in range(3000):
            changed, at = bytearray(data), rng.randrange(right[-1][1] + 1536)
            changed[at] = rng.choice([changed[at] ^ 1 << rng.randrange(8), rng.randrange(256)])
            try:
                assert [member[1:] for member in scanned(bytes(changed))] == [member[1:] for member in right]
            except Unreadable:
                refused += 1
    assert refused > 2500


def test_any_flipped_header_bit_is_refused(tmp_path):
    data = write_tar(tmp_path / "a.tar", [MEMBERS[0], ("b.txt", b"")], tarfile.GNU_FORMAT).read_bytes()
    for bit in (bit for bit in range(4096) if bit // 8 not in (148, 154, 155)):  # the checksum's padding may vary
        changed = bytearray(data)
        changed[1536 + bit // 8] ^= 1 << bit % 8
        with pytest.raises(Unreadable, match="byte 1,536"):
            scanned(bytes(changed))


def test_what_cannot_be_indexed_says_why(tmp_path):
    with pytest.raises(Unreadable, match="gunzip"):
        scanned(gzip.compress(write_tar(tmp_path / "a.tar", MEMBERS).read_bytes()))
    for headers, message in (({"comment": "x" * 2**21}, "limit of 1 MiB"), ({"GNU.sparse.major": "1"}, "sparse")):
        member = tarfile.TarInfo("a.jpg")
        member.pax_headers = headers
        with pytest.raises(Unreadable, match=message):
            scanned(member.tobuf() + bytes(1024))
