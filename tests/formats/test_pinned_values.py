"""Stored datasets and loader states depend on these values. A change here breaks a released format."""

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

from shardmill.base.permutation import in_validation, permute
from shardmill.formats.table.digest import Digest
from shardmill.loaders import LengthBuckets, Mixture, Packed, RandomWindows, ResumableLoader, Schedule, TokenDocuments
from shardmill.loaders.packing.packed import best_fit_decreasing


def first_batch(size, batches, **options):
    return next(iter(ResumableLoader(range(size), batches, seed=1, **options))).tolist()


def test_the_split():
    hashes = np.array([xxh3_64_intdigest(b"%d" % n) for n in range(300)], "u8")
    assert np.flatnonzero(in_validation(hashes, 1234, 0.02)).tolist() == [7, 215, 216, 220, 243, 275]


def test_the_orders(tmp_path):
    assert first_batch(10, 10) == [2, 6, 5, 9, 8, 4, 7, 3, 1, 0]
    assert first_batch(10**12, 3) == [545900399449, 644318931350, 288960497752]
    assert first_batch(10, 10, block_size=4) == [9, 8, 5, 7, 4, 6, 3, 1, 2, 0]
    assert first_batch(40, LengthBuckets([n % 7 for n in range(40)], batch_size=4, bucket_size=8)) == [10, 38, 3, 24]
    assert permute(np.arange(6), 6, "export", 0).tolist() == [1, 2, 0, 4, 5, 3]
    np.save(tmp_path / "a.npy", np.arange(1000))
    assert RandomWindows(tmp_path / "a.npy", 1, 4, seed=1).take(range(4), epoch=2)[0].flatten().tolist() == [
        745,
        281,
        898,
        912,
    ]


def test_the_mixture_schedule():
    mixture = Mixture([range(3), range(10, 15), range(20, 22)], [0.5, 0.3, 0.2], 12, seed=1)
    assert list(mixture) == [1, 10, 2, 20, 0, 12, 1, 21, 0, 14, 2, 11]


def test_packing_ties():
    assert best_fit_decreasing(np.array([3, 5, 3, 2, 5, 2, 1, 7]), 8).tolist() == [1, 1, 2, 3, 2, 3, 0, 0]


def test_digests_combine_wherever_shards_end():
    hashes = np.random.default_rng(0).integers(0, 2**64, 50, "u8")
    whole = sum(int(value) << 64 * place for place, value in enumerate(hashes)) % (2**128 - 15449)
    assert {Digest.of(hashes[:cut]) + Digest.of(hashes[cut:]) for cut in range(51)} == {Digest(50, f"{whole:x}")}


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 4226, 100003])
def test_a_permutation_is_one(size):
    assert np.sort(permute(np.arange(size), size, "test")).tolist() == list(range(size))


def assert_uniform(values, bins):
    """Within five standard deviations of the chi-squared statistic's mean."""
    counts = np.bincount(values, minlength=bins)
    assert abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - (bins - 1)) < 5 * (2 * (bins - 1)) ** 0.5


def test_every_order_of_a_few_samples_is_equally_likely():
    orders = [permute(np.arange(5), 5, "test", seed) for seed in range(6000)]
    assert_uniform(np.unique(orders, axis=0, return_inverse=True)[1].ravel(), 120)


@pytest.mark.parametrize("size", [1000, 5000, 10**6, 10**9 + 7])
def test_neighbours_and_epochs_are_unrelated(size):
    positions = np.arange(min(size, 20000) // 10 * 10)
    epochs = np.array([permute(positions, size, "test", epoch) for epoch in range(400000 // len(positions))])
    tenths = epochs * 10 // size
    assert_uniform((tenths[:, :-1:2] * 10 + tenths[:, 1::2]).ravel(), 100)
    assert_uniform((tenths[:-1:2] * 10 + tenths[1::2]).ravel(), 100)
    assert_uniform((epochs % 10 * 10 + positions % 10).ravel(), 100)


def test_a_schedule():
    sources = {"web": range(3), "code": range(10, 15), "math": range(20, 9020)}
    schedule = Schedule(sources, [(7, {"web": 0.7, "code": 0.3}), (6, {"code": 1, "math": 2, "web": 1})], seed=1)
    assert list(schedule) == [0, 13, 1, 2, 12, 0, 2, 5226, 11, 8205, 1, 7112, 10]


def test_packs_in_stretches(tokenize):
    packs = Packed(TokenDocuments(tokenize(["a" * (n * n % 23 + 1) for n in range(900)]).path), 16, in_stretches=True)
    assert (len(packs), [packs.members(index).tolist() for index in (0, 99, len(packs) - 1)]) == (
        568,
        [[4], [571], [897]],
    )
