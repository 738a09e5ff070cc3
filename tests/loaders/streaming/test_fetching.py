"""How much is fetched from S3, in how many requests, and through how small a cache."""

import io
import re
import time
from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader, Subset

import shardmill
from shardmill import UsageError
from shardmill.loaders import ResumableLoader, Schedule, TarImages, TokenWindows
from shardmill.storage import cached
from shardmill.storage.page_ring import PAGE, CacheSettings, Key
from shardmill.storage.remote import filesystem
from tests.helpers import HERE, write_bank, write_tar
from tests.loaders.growing import plain
from tests.loaders.streaming.bucket import BLOCKS, LARGE, MARKS, REMOTE, fetched, wait_until_quiet

pytestmark = MARKS


@pytest.mark.parametrize("world", [1, 2])
def test_an_epoch_fetches_little_more_than_it_uses_through_a_small_cache(local, s3, cache, world):
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    ranks = [ResumableLoader(there, 8, rank=rank, world_size=world, **LARGE) for rank in range(world)]
    s3.sent.clear()
    for *shares, batch in zip(*ranks, ResumableLoader(here, 8, **LARGE), strict=True):
        assert torch.equal(torch.cat(shares), batch)
    assert 0.9 < sum(fetched(s3)) / (2 * here.tokens) < 1.15
    assert len(fetched(s3)) <= 44
    assert sum(max(file.stat().st_size, 512 * file.stat().st_blocks) for file in cache.iterdir()) <= 2_000_000


def test_a_slow_source_stays_in_the_cache_while_a_fast_one_goes_round_it(local, s3, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "3600000")
    windows = TokenWindows(f"{REMOTE}/imported", 2048)
    sources = {"fast": Subset(windows, range(2304)), "slow": Subset(windows, range(2304, 2560))}
    loader = ResumableLoader(Schedule(sources, [(2360, {"fast": 39, "slow": 1})]), 8, **LARGE)
    s3.sent.clear()
    assert len(list(loader)) == 295
    assert len(fetched(s3)) <= 36 + 4 + 4  # each block, the streams' ends, and the slow ones


def test_resuming_fetches_only_the_open_window_of_the_past(local, s3):
    loader = ResumableLoader(TokenWindows(f"{REMOTE}/ids/0.npy", 2048), 8, **LARGE)
    loader.skip(288)
    s3.sent.clear()
    assert len(list(loader)) == 32
    assert sum(fetched(s3)) < (32 * 8 + 2 * 64) * 4098 * 1.1


def limit_named_in(refusal):
    return int(re.search(r"cache of ([\d,]+)", str(refusal.value))[1].replace(",", ""))


def test_a_limit_too_small_is_refused_with_one_that_does(local, monkeypatch):
    options = {"block_size": 64, "block_window": 8}
    with pytest.raises(UsageError, match="SHARDMILL_CACHE_BYTES is 2,000,000") as refusal:
        ResumableLoader(TokenWindows(f"{REMOTE}/ids/0.npy", 2048), 8, **options)
    ResumableLoader(TokenWindows(f"{REMOTE}/ids/0.npy", 2048), 8, rank=0, world_size=4, **options)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="needs a cache"):
        ResumableLoader(TokenWindows(f"{REMOTE}/ids/0.npy", 2048), 8, rank=0, world_size=4, **options)
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", str(limit_named_in(refusal)))
    assert len(list(ResumableLoader(TokenWindows(f"{REMOTE}/ids/0.npy", 2048), 8, **options))) == 320


def test_the_cache_is_sized_by_the_replicas_on_a_machine(local, as_rank, monkeypatch):
    def needed(**sizes):
        group = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))["dp"]
        with pytest.raises(UsageError, match="needs a cache") as refusal:
            ResumableLoader(TokenWindows(f"{REMOTE}/ids/0.npy", 2048), 8, group=group, block_size=64, block_window=8)
        return limit_named_in(refusal)

    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "262144")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    as_rank(5, 16)
    one, two, four = needed(dp=4, tp=4), needed(pp=2, dp=4, tp=2), needed(pp=4, dp=4)
    assert (two / one, four / one) == pytest.approx((2, 4), rel=0.1)


def test_the_ranks_of_a_replica_fetch_each_block_once_between_them(local, s3, on_ranks, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "20e6")
    s3.fault = lambda request: time.sleep(0.05)
    on_ranks(3, "tests.loaders.one_replica", f"{REMOTE}/ids/0.npy")
    assert 1 <= sum(fetched(s3, "0.npy")) / (2560 * 4098) < 1.3


def use_the_least_cache(monkeypatch, make_loader):
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "262144")
    with pytest.raises(UsageError, match="needs a cache") as refusal:
        make_loader()
    limit = limit_named_in(refusal)
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", str(limit))
    return limit


@pytest.mark.parametrize(("batch_size", "block_window"), [(64, 2), (64, 4)])
def test_the_least_cache_fetches_nothing_twice_however_large_the_batch(
    local, s3, monkeypatch, batch_size, block_window
):
    def loader():
        windows = TokenWindows(f"{REMOTE}/ids/0.npy", 2048)
        return ResumableLoader(windows, batch_size, block_size=64, block_window=block_window)

    assert use_the_least_cache(monkeypatch, loader) < 0.5 * 2560 * 4098
    training = loader()
    s3.sent.clear()
    for _ in training:
        wait_until_quiet()  # as under a slow trainer, all that is in the look-ahead has arrived
    assert 40 <= len(fetched(s3)) <= 40 + block_window  # each block, and the streams' ends


def test_old_pages_that_the_opening_window_overwrites_are_no_cause_for_a_warning(local, monkeypatch):
    def loader(place=REMOTE):
        return ResumableLoader(TokenWindows(f"{place}/ids/0.npy", 2048), 8, block_size=64, block_window=8)

    use_the_least_cache(monkeypatch, loader)
    training, ring = loader(), CacheSettings.from_environment().ring
    first_row, first_turn = loader(local).trace(0)[0].index // 64 * 64, ring.clock()
    for row in range(first_row, first_row + 64):
        training.dataset[row]
    until_old_but_not_aging = first_turn + int(0.75 * ring.capacity) - ring.clock()
    ring.write(Key.of("other data"), 0, bytes(until_old_but_not_aging * PAGE))
    assert all(map(torch.equal, islice(training, 8), loader(local)))


def test_a_window_that_another_loader_pushed_out_comes_back_in_blocks(local, s3):
    training, expected = (
        iter(ResumableLoader(TokenWindows(f"{at}/ids/0.npy", 2048), 8, **LARGE)) for at in (REMOTE, local)
    )
    assert torch.equal(next(training), next(expected))
    TokenWindows(f"{REMOTE}/ids/1.npy", 2**21)[0]
    s3.sent.clear()
    with pytest.warns(UserWarning, match="Data left the cache"):
        assert all(map(torch.equal, islice(training, 8), expected))
    assert len(fetched(s3, "0.npy")) <= 6
    training.close()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_what_the_rank_fetched_and_can_fetch_for_themselves(local, s3, context):
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    options = {"num_workers": 1, "multiprocessing_context": context, "timeout": 120}
    other = iter(ResumableLoader(TokenWindows(f"{REMOTE}/tokens", 64), 4, **BLOCKS))  # its threads are at work
    next(other)
    loader = ResumableLoader(there, 8, **LARGE, **options, collate_fn=torch.stack)
    s3.sent.clear()
    assert all(map(torch.equal, islice(loader, 60), ResumableLoader(here, 8, **LARGE)))
    assert len(fetched(s3, "0.npy")) <= 14
    other.close()
    there, here = (TokenWindows(f"{place}/ids/1.npy", 2048) for place in (REMOTE, local))
    assert plain(list(DataLoader(there, sampler=[30, 2030], **options))) == [[here[n].tolist()] for n in (30, 2030)]


def test_counting_trained_tokens_reads_none_of_the_other_ranks_ids(local, s3):
    def counts(place):
        loader = ResumableLoader(TokenWindows(f"{place}/tokens", 64, documents=True), 32, 0, 0, 32, **LARGE)
        return [loader.trained_tokens for _ in islice(loader, 12)]

    whole = ResumableLoader(TokenWindows(local / "tokens", 64, documents=True), 32, **LARGE)
    assert counts(REMOTE) == [int((batch["labels"][:, 1:] != -100).sum()) for batch in islice(whole, 12)]
    windows = TokenWindows(f"{REMOTE}/tokens", 64, documents=True)
    with cached.noting_reads() as read:
        windows.count_trained(np.arange(len(windows)), 0)
    assert max(span.source.size for span in read) < 2 * windows.tokens / 4


def test_evaluation_reads_in_blocks(local, s3):
    loader = ResumableLoader(TokenWindows(f"{REMOTE}/ids/0.npy", 2048), 8, evaluate=True, **LARGE)
    s3.sent.clear()
    assert len(list(loader)) == 320
    assert len(fetched(s3)) <= 44


@pytest.mark.parametrize(
    ("size", "samples", "most_requests", "most_bytes"), [(80_000, 400, 8, 1.01), (3 << 20, 6, 13, 0.01)]
)
def test_jobs_read_remote_tars_in_large_ranges_and_hop_over_large_members(
    s3, tmp_path, size, samples, most_requests, most_bytes
):
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "JPEG")
    members = [(("jpg", image.getvalue().ljust(size)), ("json", b'{"uid": "u%d"}' % n)) for n in range(samples)]
    tar = write_tar(tmp_path / "a.tar", [(f"{n}.{name}", data) for n, own in enumerate(members) for name, data in own])
    filesystem(s3.url).put_file(str(tar), f"{s3.url}/a.tar")
    bank = write_bank(tmp_path / "b.pt", range(samples), key="u{}")
    for job in (
        lambda: shardmill.index(f"{s3.url}/a.tar", out=tmp_path / "index", **HERE),
        lambda: shardmill.bank(tmp_path / "index", bank, name="b", key_field="json.uid", **HERE),
        lambda: shardmill.annotate(tmp_path / "index", keep="json.uid", **HERE),
    ):
        s3.sent.clear()
        job()
        assert len(fetched(s3)) <= most_requests
        assert sum(fetched(s3)) <= most_bytes * tar.stat().st_size + 300_000
    images = TarImages(tmp_path / "index", banks=["b"])
    assert [images.key(row) for row in range(samples)] == list(map(str, range(samples)))
    assert images.signature["content"] == shardmill.index(tar, out=tmp_path / "local", **HERE).fingerprint
