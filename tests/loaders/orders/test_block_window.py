import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from shardmill import DataError, UsageError
from shardmill.loaders import Mixture, Packed, ResumableLoader, ResumableSampler, Schedule, TokenDocuments
from shardmill.loaders.packing import chunks


def batches(dataset, size, steps=None, **options):
    return list(islice(ResumableLoader(dataset, size, collate_fn=list, **options), steps))


def sources(*sizes):
    """Each item tells its source and its row."""
    return {f"s{number}": range(number * 10**6, number * 10**6 + size) for number, size in enumerate(sizes)}


@pytest.mark.parametrize("seed", range(25))
def test_an_epoch_has_each_sample_once_through_any_change_of_world_and_batch_size(seed):
    rng = random.Random(seed)
    size = rng.randint(40, 3000)
    options = {"block_size": rng.choice([1, 3, 16, 100, 5000]), "block_window": rng.choice([1, 2, 7, 64]), "seed": seed}
    seen, state = [], None
    while not (state and state["epoch"]):
        batch_size = min(rng.randint(1, 40), size - len(seen))
        world = rng.randint(1, min(batch_size, 4))
        ranks = [ResumableLoader(range(size), batch_size, rank=r, world_size=world, **options) for r in range(world)]
        for loader in ranks if state else ():
            loader.load_state_dict(state)
        steps = rng.randint(1, 30)
        seen += [row for loader in ranks for batch in islice(loader, steps) for row in batch.tolist()]
        state = ranks[0].state_dict()
    assert size - batch_size < len(seen) == len(set(seen) & set(range(size)))


def test_the_order_is_pinned_and_differs_by_seed_and_epoch():
    options = {"block_size": 10, "block_window": 4}
    loader = ResumableLoader(range(1005), 6, collate_fn=list, **options)
    first, second = list(loader), list(loader)
    assert first[:2] == [[402, 562, 560, 452, 633, 634], [408, 406, 563, 458, 456, 632]]
    assert second[:2] != first[:2] != batches(range(1005), 6, 2, seed=1, **options)
    assert list(ResumableSampler(range(1005), 6, **options)) == [row for batch in first for row in batch]
    assert batches(range(1005), 6, 1, evaluate=True, **options) == [list(range(6))]


@pytest.mark.parametrize("window", [128, 512])
def test_every_batch_mixes_the_window_and_no_more_blocks_are_open(window):
    blocks = np.array(batches(range(200_003), 256, block_size=64, block_window=window)) // 64
    assert min(len(set(batch)) for batch in blocks.tolist()) >= 0.8 * min(window, 256)
    for step in range(0, len(blocks), 16):
        assert len(np.unique(blocks[step : step + window * 64 // 256])) <= 2.2 * window


def test_a_block_is_not_read_from_front_to_back():
    rows = np.array(batches(range(64_000), 8, block_size=64, block_window=8)).ravel()
    when = np.argsort(rows).reshape(-1, 64).argsort(1).argsort(1)
    assert abs(np.corrcoef(when.ravel(), np.tile(np.arange(64), 1000))[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("kind", "batch_size", "world", "most"),
    [
        ("plain", 256, 4, 1),
        ("plain", 1024, 8, 1),
        ("plain", 192, 6, 1.1),
        ("schedule", 256, 4, 1.1),
        ("mix", 256, 4, 1.1),
    ],
)
def test_a_rank_reads_mostly_its_own_blocks(kind, batch_size, world, most):
    parts = sources(60_000, 30_000, 40_000)
    dataset = {
        "plain": range(128 * 32 * 32),
        "schedule": Schedule(parts, [(50_000, {"s0": 5, "s1": 3, "s2": 1}), (30_000, {"s0": 1, "s2": 2})]),
        "mix": Mixture(list(parts.values()), [5, 3, 1], 80_000),
    }[kind]
    options = {"block_size": 32, "block_window": 128, "world_size": world}
    own = [set(np.ravel(batches(dataset, batch_size, rank=rank, **options)) // 32) for rank in range(world)]
    assert sum(map(len, own)) <= (most + 0.1 * (kind != "plain")) * len(set().union(*own))


def test_a_schedule_keeps_its_promises_in_a_window():
    parts, options = sources(1000, 900, 500), {"block_size": 8, "block_window": 16, "collate_fn": list}
    first = ResumableLoader(Schedule(parts, [(5000, {"s0": 3, "s1": 1})]), 20, **options)
    seen = list(islice(first, 30))
    assert all(Counter(row // 10**6 for row in batch) == {0: 15, 1: 5} for batch in seen)
    assert first.sources == [f"s{row // 10**6}" for row in seen[-1]]
    assert [sample.index for sample in first.trace(7)] == [row % 10**6 for row in seen[7]]

    changed = Schedule(parts, [(600, {"s0": 3, "s1": 1}), (1800, {"s0": 550, "s1": 750, "s2": 500})])
    for rank in range(3):
        (resumed := ResumableLoader(changed, 9, seed=5, rank=rank, world_size=3, **options)).load_state_dict(
            first.state_dict()
        )
        seen += resumed
    assert sorted(row for batch in seen for row in batch) == [row for part in parts.values() for row in part]
    with pytest.raises(DataError, match="another order.*block"):
        ResumableLoader(changed, 9).load_state_dict(first.state_dict())
    assert changed[0] == Schedule(parts, [(600, {"s0": 3, "s1": 1})])[0]  # the loaders have left it as it was


@pytest.mark.parametrize("kind", [ResumableLoader, ResumableSampler])
def test_each_open_chunk_is_packed_once(tokens, monkeypatch, kind):
    for name, value in (("_CACHED_CHUNKS", 2), ("_FEWEST_PACKS", 16), ("_MOST_PACKS", 16)):
        monkeypatch.setattr(chunks, name, value)
    packs, packed = Packed(TokenDocuments(tokens), 32, in_stretches=True), []
    original = chunks.Chunks._pack_chunk
    monkeypatch.setattr(chunks.Chunks, "_pack_chunk", lambda *given: packed.append(given) or original(*given))
    order = kind(packs, 8, block_size=packs.packs_in_a_stretch, block_window=8)
    list(order if kind is ResumableLoader else map(packs.members, order))
    assert 8 < len(packed) <= len(packs) // packs.packs_in_a_stretch + 2 * 8


def test_what_makes_no_sense_is_refused():
    schedule = Schedule(sources(100), [(50, {"s0": 1})])
    for dataset, options in ((range(99), {"block_window": 4}), (schedule, {"block_size": 4})):
        with pytest.raises(UsageError, match="block_window"):
            ResumableLoader(dataset, 4, **options)
    with pytest.raises(UsageError, match="needs a ResumableLoader"):
        ResumableSampler(schedule, 4, block_size=4, block_window=4)
    state = ResumableLoader(range(99), 4, block_size=4).state_dict()
    with pytest.raises(DataError, match="block_window"):
        ResumableLoader(range(99), 4, block_size=4, block_window=2).load_state_dict(state)
