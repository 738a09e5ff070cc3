import json
import random
import tracemalloc
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from shardmill import DataError, UsageError
from shardmill.loaders import (
    LengthBuckets,
    Mixture,
    Packed,
    RandomWindows,
    ResumableLoader,
    ResumableSampler,
    SftExamples,
    TokenWindows,
)
from shardmill.loaders.datasets.base import MapDataset
from shardmill.loaders.orders.order import SampleOrder


def plain(items):
    return [repr(item) for item in items]


def endless(loader):
    while True:
        yield from loader


def global_batches(dataset, batches, steps, world_size=1, state=None, **options):
    """The ranks' next batches joined in rank order, and the state after them as it would come from a file."""
    loaders = [
        ResumableLoader(dataset, batches, 3, rank, world_size, collate_fn=plain, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    seen = [
        list(chain(*step)) for step in zip(*(list(islice(endless(loader), steps)) for loader in loaders), strict=True)
    ]
    [saved] = {json.dumps(loader.state_dict()) for loader in loaders}
    return seen, json.loads(saved)


def assert_resumes_at_every_step(dataset, batches, **options):
    steps = 2 * len(ResumableLoader(dataset, batches, **options)) + 1
    whole, _ = global_batches(dataset, batches, steps, **options)
    for stop in range(steps + 1):
        before, state = global_batches(dataset, batches, stop, 2, **options)
        _, state = global_batches(dataset, batches, 0, 1, state, **options)
        after, _ = global_batches(dataset, batches, steps - stop, 1 + 2 * (stop % 2), state, **options)
        assert before + after == whole
    return whole


@pytest.mark.parametrize("options", [{}, {"block_size": 5}, {"shuffle": False}])
@pytest.mark.parametrize("size", [24, 27])
def test_any_stop_resumes_on_any_world_size(size, options):
    whole = assert_resumes_at_every_step(range(size), 4, **options)
    first, second = (list(chain(*whole[start : start + 6])) for start in (0, 6))
    assert len(set(first)) == len(set(second)) == 24
    assert (first == second) == ("shuffle" in options)


def test_every_dataset_resumes(tokens, examples):
    windows, tuned = TokenWindows(tokens, 4, stride=700), SftExamples(examples)
    assert_resumes_at_every_step(windows, 5)
    assert_resumes_at_every_step(RandomWindows(tokens, 4, 9), 3)
    assert_resumes_at_every_step(Mixture([windows, TokenWindows(tokens, 4)], [3, 1], 12), 4)
    assert_resumes_at_every_step(Packed(tuned, 2000), 5)
    assert_resumes_at_every_step(range(40), LengthBuckets(range(40), max_tokens=160, bucket_size=10))


@pytest.mark.parametrize("persistent", [False, True])
def test_prefetched_batches_are_not_counted_and_workers_see_each_epoch(tokens, persistent):
    dataset, seen, state = RandomWindows(tokens, 4, 24), [], None
    for steps in (2, 4, 9):
        batches, state = global_batches(
            dataset, 4, steps, 1, state, num_workers=2, prefetch_factor=4, persistent_workers=persistent
        )
        seen += batches
    assert seen == global_batches(dataset, 4, 15)[0]
    assert not set(chain(*seen[:6])) & set(chain(*seen[6:12]))


def test_seed_and_epoch_are_independent():
    second_epoch = [list(loader) for loader in [ResumableLoader(range(99), 99, seed=0)] * 2][1]
    assert not second_epoch[0].equal(next(iter(ResumableLoader(range(99), 99, seed=1))))


def test_a_billion_samples_need_no_array_and_no_replay():
    loader = ResumableLoader(range(10**9), 8)
    tracemalloc.start()
    loader.load_state_dict(loader.state_dict() | {"epoch": 7, "position": 10**9 - 16})
    assert [len(batch) for batch in loader] == [8, 8]
    assert tracemalloc.get_traced_memory()[1] < 10**7
    tracemalloc.stop()
    assert (loader.epoch, len(json.dumps(loader.state_dict())) < 500) == (8, True)


def test_uneven_shares_are_weighted_to_the_global_mean():
    loaders = [ResumableLoader(range(50), 8, rank=rank, world_size=3) for rank in range(3)]
    shares = [next(iter(loader)).double() for loader in loaders]
    assert [len(share) for share in shares] == [3, 3, 2]
    weighted = sum(share.mean() * loader.loss_weight for share, loader in zip(shares, loaders, strict=True)) / 3
    assert weighted == pytest.approx(torch.cat(shares).mean())


@pytest.mark.parametrize("size", [0, 2, 37])
@pytest.mark.parametrize("buckets", [False, True])
def test_evaluation_counts_each_sample_once(size, buckets):
    batches = LengthBuckets(range(size), batch_size=16) if buckets else 16
    loaders = [ResumableLoader(range(size), batches, rank=rank, world_size=8, evaluate=True) for rank in range(8)]
    for _ in range(2):
        seen = [list(loader) for loader in loaders]
        assert sorted(int(n) for steps in seen for batch in steps for n in batch) == list(range(size))
        assert list(map(len, seen)) == list(map(len, loaders))


def test_a_state_is_refused_for_another_dataset_or_order(tokens, tokenize, texts):
    state = ResumableLoader(TokenWindows(tokens, 8), 4).state_dict()
    ResumableLoader(TokenWindows(tokenize(texts, "same").path, 8), 6).load_state_dict(state)
    for loader, message in (
        (ResumableLoader(TokenWindows(tokens, 9), 4), "sequence_length 8"),
        (ResumableLoader(TokenWindows(tokenize(texts[::-1]).path, 8), 4), "content"),
        (ResumableLoader(TokenWindows(tokens, 8), 4, seed=1), "seed 0"),
    ):
        with pytest.raises(DataError, match=message):
            loader.load_state_dict(state)
    for change, message in (({"version": [3, ""]}, "version 3"), ({"position": -1}, "damaged")):
        with pytest.raises(DataError, match=message):
            ResumableLoader(TokenWindows(tokens, 8), 4).load_state_dict(state | change)


def test_settings_that_would_starve_a_rank_are_refused():
    with pytest.raises(UsageError, match="too small for 8 ranks"):
        ResumableLoader(range(99), 4, rank=0, world_size=8)
    with pytest.raises(UsageError, match="do not fill"):
        ResumableLoader(range(3), 4)


def test_iterating_leaves_the_trainers_generator_alone():
    before = torch.get_rng_state()
    list(ResumableLoader(range(8), 4))
    assert torch.get_rng_state().equal(before)


def test_blocks_stay_together_and_cover_everything():
    rng = random.Random(0)
    for size, block in ((rng.randint(1, 300), rng.randint(1, 40)) for _ in range(100)):
        [order] = ResumableLoader(range(size), size, seed=size, block_size=block)
        assert sorted(order.tolist()) == list(range(size))
        assert np.count_nonzero(np.diff(order.numpy() // block)) == (size - 1) // block


def test_pytorchs_wrappers_keep_the_checks_and_the_epochs(tokens, examples):
    for wrap in (lambda dataset: Subset(dataset, [0, 1, 2]), lambda dataset: ConcatDataset([dataset])):
        loader = ResumableLoader(wrap(RandomWindows(tokens, 8, 3)), 3, shuffle=False, collate_fn=plain)
        assert list(loader) != list(loader)
        with pytest.raises(DataError, match="another dataset"):
            ResumableLoader(wrap(RandomWindows(tokens, 9, 3)), 3, shuffle=False).load_state_dict(loader.state_dict())
    tuned = SftExamples(examples)
    assert Packed(Subset(tuned, [4, 9]), 999).lengths.tolist() == [tuned.lengths[[4, 9]].sum()]


def test_an_evaluation_that_was_left_early_begins_again():
    loader = ResumableLoader(range(10), 4, evaluate=True)
    next(iter(loader))
    assert torch.cat(list(loader)).tolist() == list(range(10))


def test_an_evaluation_goes_on_from_a_loaded_state():
    loader = ResumableLoader(range(10), 4, evaluate=True)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert torch.cat(list(loader)).tolist() == list(range(4, 10))


class Backwards(SampleOrder):
    def samples(self, positions, epoch):
        return self.size - 1 - positions


class Multiples(MapDataset):
    """A dataset of which the loader has never heard, with an order and a setting of its own."""

    def __init__(self, factor):
        self.size, self.signature, self.factor = 12, {"dataset": "Multiples"}, factor

    @property
    def state_details(self):
        return {"factor": self.factor}

    def make_order(self, options):
        return Backwards(self, options)

    def _item(self, index, epoch):
        return index * self.factor


def test_a_new_dataset_brings_its_own_order_and_state():
    assert assert_resumes_at_every_step(Multiples(2), 4)[0] == ["22", "20", "18", "16"]
    assert list(ResumableSampler(Multiples(2), 4)) == list(range(11, -1, -1))
    with pytest.raises(DataError, match="it has factor 2"):
        ResumableLoader(Multiples(3), 4).load_state_dict(ResumableLoader(Multiples(2), 4).state_dict())
