"""Loaders on S3. The oracle is the same loader on the local copy."""

import io
import os
import random
import re
import shutil
import threading
import time
import warnings
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import ConcatDataset, DataLoader, Subset
from werkzeug import Response

import shardmill
from shardmill import DataError, UsageError, loaders
from shardmill.base.errors import MachineError
from shardmill.loaders import Packed, ResumableLoader, Schedule, SftExamples, TarImages, TarSamples, TokenWindows
from shardmill.storage import cached, files
from shardmill.storage.page_ring import PAGE, CacheSettings, Key
from shardmill.storage.remote import filesystem
from tests.cluster.servers import s3_error, serving
from tests.helpers import HERE, arrays_in, make_texts, wait_for, write_bank, write_rows, write_samples, write_tar
from tests.loaders.growing import plain

REMOTE = "s3://bucket/streaming"
BLOCKS = {"block_size": 8, "block_window": 4}
LARGE = {"block_size": 64, "block_window": 2}  # of 256 KB
pytestmark = pytest.mark.filterwarnings("error:Data left the cache")


@pytest.fixture(scope="module")
def local(s3_server, tmp_path_factory, tiny):
    """A dataset of each kind, with a selection, and the same folder in the bucket."""
    folder, texts = tmp_path_factory.mktemp("streaming"), make_texts(3000, random.Random(0), most=12)
    rows = [{"text": text, "prompt": text, "completion": text[::-1], "length": len(text)} for text in texts]
    source, made = write_rows(tmp_path_factory.mktemp("rows") / "a.jsonl", rows), {"val_ratio": 0, "tokenizer": tiny}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardmill.jobs.inputs.units.unit_bytes", lambda total: total // 2 + 1)
        shardmill.tokenize(source, out=folder / "tokens", **made, **HERE)
        shardmill.sft(source, out=folder / "sft", max_length=256, max_samples=300, **made, **HERE)
        shardmill.records(source, out=folder / "records", **HERE)
    tars = [write_samples(folder / f"tars/{n}.tar", range(40 * n, 40 * n + 40)) for n in range(3)]
    shardmill.index(tars, out=folder / "index", **HERE)
    shardmill.bank(folder / "index", write_bank(source.with_name("b.pt"), range(119, -1, -1)), name="b", **HERE)
    for name in ("tokens", "sft", "records", "index"):
        shardmill.select(folder / name, name="half", fraction=0.5, **HERE)
    shardmill.export(folder / "tokens", format="int32", out=folder / "int32", **HERE)
    (folder / "ids").mkdir()
    for number in range(2):
        np.save(folder / f"ids/{number}.npy", np.random.default_rng(number).integers(500, size=2049 * 2560, dtype="u2"))
    shutil.copy(folder / "ids/0.npy", source.with_name("train.npy"))
    shardmill.import_(source.parent, format="npy", out=folder / "imported", tokenizer=tiny, **HERE)
    filesystem(REMOTE).put(f"{folder}/", REMOTE, recursive=True)
    (folder / "tars").rename(folder / "moved")
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, s3):
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "2000000")
    yield tmp_path / "cache"
    wait_until_quiet()


def wait_until_quiet():
    wait_for(lambda: not any(thread.name == "shardmill-background" for thread in threading.enumerate()))


def fetched(s3, name=""):
    return [size for method, path, size in s3.sent if method == "GET" and name in path]


def moved(place):
    return {} if place == REMOTE else {"root": f"{place}/moved"}


DATASETS = {
    "windows": lambda at: TokenWindows(f"{at}/tokens", 64, stride=50),
    "windows of a selection": lambda at: TokenWindows(f"{at}/tokens", 64, "half", documents=True),
    "random windows": lambda at: loaders.RandomWindows(f"{at}/tokens", 16, 200),
    "documents": lambda at: loaders.TokenDocuments(f"{at}/tokens", "half"),
    "packs in chunks": lambda at: Packed(loaders.TokenDocuments(f"{at}/tokens"), 128, in_stretches=True),
    "examples": lambda at: SftExamples(f"{at}/sft", "half"),
    "packs": lambda at: Packed(SftExamples(f"{at}/sft"), 256),
    "records": lambda at: loaders.Records(f"{at}/records", "half"),
    "samples": lambda at: TarSamples(f"{at}/index", split="half", **moved(at)),
    "images": lambda at: TarImages(f"{at}/index", np.array, ["b"], fields=["txt"], **moved(at)),
    "samples with vectors": lambda at: TarSamples(f"{at}/index", banks=["b"], decode=True, **moved(at)),
    "whole images": lambda at: TarImages(f"{at}/index", np.array, ["b"], size=8, map=dict, **moved(at)),
    "int32": lambda at: loaders.load_data(f"{at}/int32", SimpleNamespace(vocab_size=600, block_size=32))[0],
    "wrapped": lambda at: Subset(ConcatDataset([TokenWindows(f"{at}/tokens", 64)] * 2), range(1, 900, 3)),
    "schedule": lambda at: Schedule(
        {split: TokenWindows(f"{at}/tokens", 64, split) for split in ("train", "half")},
        [(60, {"train": 1}), (200, {"train": 1, "half": 2})],
    ),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_the_same_batches_and_states_and_all_is_prefetched(local, kind, monkeypatch):
    here, there = (DATASETS[kind](place) for place in (local, REMOTE))
    expected, loader = (ResumableLoader(dataset, 6, seed=3, **BLOCKS) for dataset in (here, there))
    threads, fetch = set(), files.read_object
    monkeypatch.setattr(files, "read_object", lambda *range_: threads.add(threading.get_ident()) or fetch(*range_))
    for batch, wanted in islice(zip(loader, expected, strict=True), 7):
        assert plain(batch) == plain(wanted)
        if kind == "images":
            assert there.targets["b"][batch[1]][:, 0].tolist() == [int(f["txt"].split()[1]) for f in batch[2]]
    assert threading.get_ident() not in threads
    assert loader.state_dict() == expected.state_dict()
    assert [row.row for row in loader.trace(2)[0].rows] == [row.row for row in expected.trace(2)[0].rows]

    halves = [ResumableLoader(dataset, 6, 3, 1, 2, **BLOCKS) for dataset in (here, there)]
    for half, other in zip(halves, (loader, expected), strict=True):
        half.load_state_dict(other.state_dict())
    assert plain(list(islice(halves[0], 30))) == plain(list(islice(halves[1], 30)))


@pytest.mark.parametrize("length", [5, 64, 9000])
def test_large_batches_of_windows_are_those_of_a_local_copy(local, length):
    """They come from the cache at once, but for those that it lacks or that span two shards."""
    rng = np.random.default_rng(length)
    for name in ("tokens", "ids/0.npy"):
        there, here = (TokenWindows(f"{place}/{name}", length, stride=3) for place in (REMOTE, local))
        around_the_shards_ends = np.add.outer(here._ids.offsets // 3, np.arange(-9, 3)).ravel() % len(here)
        for indices in [around_the_shards_ends, *rng.integers(len(here), size=(3, 40))] * 2:
            assert torch.equal(there.take(indices), here.take(indices))


def test_the_tokenizer_is_read_from_the_bucket(local):
    there = SftExamples(f"{REMOTE}/sft")
    assert there.tokenizer().get_vocab() == SftExamples(local / "sft").tokenizer().get_vocab()


def test_other_ways_to_read(local):
    here, there = (SftExamples(f"{place}/sft") for place in (local, REMOTE))
    assert plain(list(ResumableLoader(there, 64, evaluate=True))) == plain(
        list(ResumableLoader(here, 64, evaluate=True))
    )
    assert there.attribute("length").tolist() == there.lengths.tolist() == here.lengths.tolist()
    for order in (8, loaders.LengthBuckets(here.lengths, max_tokens=999)):
        with pytest.warns(UserWarning, match="a request for each sample"):
            assert plain(next(iter(ResumableLoader(there, order)))) == plain(next(iter(ResumableLoader(here, order))))
    with pytest.warns(UserWarning, match="each block for every rank"):
        ResumableLoader(there, 8, block_size=8)
    windows = [TokenWindows(f"{place}/tokens", 64) for place in (local, REMOTE)]
    batches = [DataLoader(own, 5, sampler=loaders.ResumableSampler(own, 5, **BLOCKS)) for own in windows]
    assert plain(list(batches[0])) == plain(list(batches[1]))
    assert TarSamples(f"{REMOTE}/index")["077"]["txt"] == b"caption 77"
    assert TarSamples(local / "index", root=f"{REMOTE}/tars")[-1]["txt"] == b"caption 119"


@pytest.mark.parametrize("kind", [ResumableLoader, loaders.ResumableSampler])
def test_the_warning_of_a_costly_order_points_at_the_callers_line(local, kind):
    with pytest.warns(UserWarning, match="a request for each sample") as caught:
        kind(SftExamples(f"{REMOTE}/sft"), 8)
    assert [each.filename for each in caught if "a request" in str(each.message)] == [__file__]


def test_one_rank_gives_one_warning_with_all_the_costs(local, cache, as_rank, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in (("/", "ext4"), (str(cache.parent), "nfs4"))]
    monkeypatch.setenv("SHARDMILL_CACHE_BYTES", "9e12")

    def warnings_of(rank):
        as_rank(rank, 4)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ResumableLoader(
                SftExamples(f"{REMOTE}/sft"),
                8,
                group=init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))["dp"],
            )
        return [str(each.message) for each in caught if each.category is UserWarning]

    assert "network disk" not in warnings_of(0)[0]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    [message], *others = map(warnings_of, range(4))
    assert re.search(r"a request for each sample.* a network disk \(nfs4\).* its disk has room for", message)
    assert others == [[], [], []]


def test_a_state_goes_on_from_a_bucket_after_the_data_has_grown(versions, s3):
    filesystem(s3.url).put(f"{versions[2]}/tokens/", s3.url, recursive=True)
    for split in ("train", "repeated"):
        old, there, here = (
            ResumableLoader(TokenWindows(path, 8, split, documents=True), 4, **BLOCKS)
            for path in (versions[0] / "tokens", s3.url, versions[2] / "tokens")
        )
        next(iter(old))
        there.load_state_dict(old.state_dict())
        here.skip(len(here))
        assert plain([*there, *there]) == plain([*old, *here])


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


def test_passing_faults_are_retried(local, s3, monkeypatch):
    monkeypatch.setenv("SHARDMILL_PATIENCE", "6")
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    loader, faults, numbers = ResumableLoader(there, 8, **LARGE), ["throttle", "cut", "reset", None], count()
    s3.fault = lambda request: faults[number % 4] if (number := next(numbers)) < 7 else None
    assert all(map(torch.equal, islice(loader, 40), ResumableLoader(here, 8, **LARGE)))
    assert next(numbers) > 10


@pytest.mark.parametrize("fault", ["forbidden", "cut", "silent"])
def test_a_lasting_fault_names_the_object_and_loses_no_batch(local, s3, monkeypatch, fault):
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    loader, released = ResumableLoader(there, 8, **LARGE), threading.Event()
    answers = {"forbidden": lambda: s3_error("AccessDenied", 403), "cut": lambda: "cut", "silent": released.wait}
    s3.fault = lambda request: answers[fault]()
    with monkeypatch.context() as patch, pytest.raises(MachineError, match=f"{REMOTE}/ids/0.npy"):
        patch.setenv("SHARDMILL_PATIENCE", "0.3")
        next(iter(loader))
    s3.fault = lambda request: None
    released.set()
    assert torch.equal(next(iter(loader)), next(iter(ResumableLoader(here, 8, **LARGE))))


def test_an_outage_that_the_cache_covers_does_no_harm(local, s3):
    there, here = (TokenWindows(f"{place}/ids/0.npy", 2048) for place in (REMOTE, local))
    pairs, refused = zip(*(ResumableLoader(own, 8, **LARGE) for own in (there, here)), strict=True), []
    next(pairs)
    wait_until_quiet()
    s3.fault = lambda request: refused.append(request) or s3_error("AccessDenied", 403)
    while not refused:
        next(pairs)
        wait_until_quiet()
    s3.fault = lambda request: None
    assert all(torch.equal(*pair) for pair in islice(pairs, 30))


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


def test_a_replaced_tar_is_refused_and_a_new_index_gets_no_old_pages(s3, tmp_path):
    def upload(text):
        tar = write_tar(tmp_path / "a.tar", [(f"{n}.txt", text * 20_000) for n in range(4)])
        filesystem(s3.url).put_file(str(tar), f"{s3.url}/a.tar")

    upload(b"a")
    shardmill.index(f"{s3.url}/a.tar", out=tmp_path / "index", **HERE)
    in_place, by_root = TarSamples(tmp_path / "index"), TarSamples(tmp_path / "index", root=s3.url)
    assert in_place[0]["txt"] == by_root[0]["txt"] == b"a" * 20_000
    upload(b"b")  # of the same size, and with the same headers
    for samples in (in_place, by_root, TarSamples(tmp_path / "index")):
        with pytest.raises(DataError, match="a.tar was replaced.*pass root="):
            list(ResumableLoader(samples, 1, evaluate=True))
    shardmill.index(f"{s3.url}/a.tar", out=tmp_path / "new", **HERE)
    for samples in (TarSamples(tmp_path / "new"), TarSamples(tmp_path / "index", root=s3.url)):
        assert [sample["txt"] for sample in samples] == [b"b" * 20_000] * 4
    with pytest.raises(DataError, match="elsewhere/a.tar does not exist.*pass root="):
        TarSamples(tmp_path / "index", root=f"{s3.url}/elsewhere")


def test_a_file_that_nothing_vouches_for_is_not_taken_from_an_earlier_run():
    def serve(value):
        np.save(file := io.BytesIO(), np.full(99, value, "u2"))
        files["data"] = file.getvalue()

    def answer(environ, start_response):
        response = Response(files["data"], mimetype="application/octet-stream")
        return response.make_conditional(environ, True, len(files["data"]))(environ, start_response)

    files = {}
    with serving(answer) as url:
        for value in (1, 2):
            serve(value)
            assert TokenWindows(f"{url}/ids.npy", 3)[5].tolist() == [value] * 4


def test_an_array_may_be_written_again_but_not_replaced(local, s3):
    store = filesystem(s3.url)
    store.put(f"{local}/tokens/", s3.url, recursive=True)
    there, here = TokenWindows(s3.url, 64), TokenWindows(local / "tokens", 64)
    ids = {path: path.read_bytes() for path in sorted(arrays_in(local / "tokens"), key=os.path.getsize)[-2:]}

    def upload(change):
        for path, data in ids.items():
            store.pipe_file(f"{s3.url}/{path.relative_to(local / 'tokens')}", change(data))

    time.sleep(1)  # S3 tells the time in seconds
    upload(bytes)
    assert torch.equal(there[0], here[0])
    for change, message in ((lambda data: data[:-2] + b"\1\0", "was replaced"), (lambda data: data[:99], "cut or")):
        upload(change)
        for row in (300, -1):  # in an object that has been read, and in one that has not
            with pytest.raises(DataError, match=f"{s3.url}/arrays.*{message}"):
                there[row]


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
