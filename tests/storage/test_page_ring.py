import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest

from shardmill import UsageError
from shardmill.base.errors import MachineError
from shardmill.storage.page_ring import PAGE, CacheSettings, Key, PageRing
from tests.helpers import ROOT, wait_for

LIMIT = 40 * PAGE
WRITER = """
import random, sys
from shardmill.storage.page_ring import PageRing
from tests.storage.test_page_ring import LIMIT, ranges_served, served, write_some
ring, rng = PageRing(sys.argv[1], LIMIT), random.Random(sys.argv[2])
while True:
    write_some(ring, rng)
    served(ring)
    ranges_served(ring, rng)
"""


def content(name, page):
    return f"{name} {page:011d}".encode() * (PAGE // 16)


def write_some(ring, rng):
    name, first, count = rng.choice(["left", "west"]), rng.randrange(90), rng.randint(1, 10)
    ring.write(Key.of(name), first, b"".join(content(name, page) for page in range(first, first + count)))
    return [(name, page) for page in range(first, first + count)]


def served(ring):
    """The pages that it has, each of which must be right."""
    found = {
        (name, number): page
        for name in ("left", "west")
        for first in range(0, 100, 20)
        for number, page in enumerate(ring.read(Key.of(name), first, 20), first)
        if page
    }
    assert all(page.data == content(*place) for place, page in found.items())
    return set(found)


def ranges_served(ring, rng):
    """The pages of the ranges that it serves at once, and of those that it serves one by one. All must be right."""
    size = rng.choice([1, 4098, PAGE, 2 * PAGE + 1])
    wanted = [(rng.choice(["left", "west"]), rng.randrange(100 * PAGE)) for _ in range(200)]
    keys = np.array([Key.of(name) for name, _ in wanted], np.uint64)
    rows, is_found = ring.read_ranges(keys, np.array([at for _, at in wanted]), size)
    at_once, singly = set(), set()
    for (name, at), row, is_in_row in zip(wanted, rows, is_found, strict=True):
        pages = [(name, page) for page in range(at // PAGE, (at + size - 1) // PAGE + 1)]
        for found, data in ((at_once, is_in_row and row.data), (singly, ring.read_range(Key.of(name), at, size))):
            if data:
                assert data == b"".join(content(*page) for page in pages)[at % PAGE :][:size]
                found.update(pages)
    return at_once, singly


def test_ranges_are_served_at_once_as_they_are_one_by_one(tmp_path):
    ring, rng, counts = PageRing(str(tmp_path), LIMIT), random.Random(0), np.zeros(2)
    assert ranges_served(ring, rng) == (set(), set())
    for _ in range(60):
        write_some(ring, rng)
        at_once, singly = ranges_served(ring, rng)
        assert at_once <= singly <= served(ring)
        counts += len(at_once), len(singly)
    assert counts[0] > max(0.9 * counts[1], 500), "only a range that goes round the ring's end is left over"


def test_it_holds_exactly_the_latest_pages_and_stays_within_its_limit(tmp_path):
    ring, rng, written = PageRing(str(tmp_path), LIMIT), random.Random(0), []
    for _ in range(200):
        written += write_some(ring, rng)
        assert served(ring) == set(written[-ring.capacity :])
    [file] = tmp_path.iterdir()
    assert 0.9 * LIMIT < file.stat().st_size <= LIMIT
    assert PageRing(str(tmp_path), PageRing.limit_for(LIMIT)).capacity * PAGE == LIMIT


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_file_serves_nothing_wrong_and_mends_itself(tmp_path, seed):
    ring, rng = PageRing(str(tmp_path), LIMIT), random.Random(seed)
    for _ in range(20):
        write_some(ring, rng)
    before = served(ring)
    ranges_served(ring, rng)  # this maps the file while it is whole
    with open(ring.path, "r+b") as file:
        if seed % 2:
            file.truncate(rng.randrange(LIMIT // 2 >> seed))
        else:
            for at in (0, PAGE + rng.randrange(4000), *rng.sample(range(2 * PAGE, LIMIT - 4 * PAGE), 9)):
                file.seek(at)
                file.write(rng.randbytes(100))
    assert set.union(served(ring), *ranges_served(ring, rng)) < before
    assert set(write_some(ring, rng)) <= served(ring)


def test_processes_share_it_and_any_may_be_killed(tmp_path):
    ring = PageRing(str(tmp_path), LIMIT)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, str(n)], cwd=ROOT) for n in range(4)]
    try:
        for writer in writers:
            enough = ring.clock() + 1000
            wait_for(lambda enough=enough: served(ring) and ring.clock() > enough)
            writer.kill()
            assert writer.wait() == -signal.SIGKILL
    finally:
        for writer in writers:
            writer.kill()
    assert set(write_some(ring, random.Random(0))) <= served(ring)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= LIMIT


def test_a_new_limit_frees_the_old_file_once_it_is_idle_and_nothing_else(tmp_path):
    others = [tmp_path / name for name in ("notes.pages", "shardmill-1.pages.bak", "only-copy.tar")]
    for path in others:
        path.write_text("mine")
    (tmp_path / "shardmill-7.pages").symlink_to(others[2])
    old, writer = tmp_path / f"shardmill-{LIMIT}.pages", [sys.executable, "-c", WRITER, tmp_path, "0"]
    with subprocess.Popen(writer, cwd=ROOT) as user:
        try:
            wait_for(lambda: old.exists() and old.stat().st_size)
            PageRing(str(tmp_path), 2 * LIMIT)
            assert old.exists()
        finally:
            user.kill()
    PageRing(str(tmp_path), 2 * LIMIT)
    assert not old.exists()
    assert len(os.listdir(tmp_path)) == 5
    assert [path.read_text() for path in others] == ["mine"] * 3
    with pytest.raises(MachineError, match="cannot be written.*SHARDMILL_CACHE"):
        PageRing(str(tmp_path), 7)


def test_the_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("SHARDMILL_CACHE", raising=False)
    for given, limit in (("", 32 * 10**9), ("1000000", 10**6), ("1.5e12", 15 * 10**11)):
        monkeypatch.setenv("SHARDMILL_CACHE_BYTES", given)
        assert CacheSettings.from_environment() == CacheSettings(str(tmp_path / "shardmill"), limit)
    for given in ("10GB", "-1", "inf", "1e400", "100"):
        monkeypatch.setenv("SHARDMILL_CACHE_BYTES", given)
        with pytest.raises(UsageError, match="SHARDMILL_CACHE_BYTES"):
            CacheSettings.from_environment()
