import random

import numpy as np
import pytest

from shardmill.jobs.dedup.minhash import Banding, MinHashes, jaccard
from shardmill.jobs.text.words import Words
from tests.jobs.text import oracle


def signed(texts):
    signatures = MinHashes(np.arange(len(texts)))
    signatures.add(Words.of(texts, strict=True))
    return signatures


@pytest.mark.parametrize("length", [8, 30, 150, 1500])
def test_signatures_estimate_the_similarity_at_any_length(length):
    rng = random.Random(length)
    firsts = [" ".join(f"w{rng.randrange(999)}" for _ in range(length)) for _ in range(100)]
    seconds = [" ".join(text.split()[: length * 3 // 4] + ["new"] * 3) for text in firsts]
    exact = [oracle.jaccard(*map(oracle.shingles, pair)) for pair in zip(firsts, seconds, strict=True)]
    errors = jaccard(signed(firsts).bins(), signed(seconds).bins()) - exact
    assert abs(errors.mean()) < 0.01
    assert errors.std() < 0.035


@pytest.mark.parametrize("length", [1, 5, 6, 30])
def test_no_two_of_many_rows_with_few_shingles_have_alike_signatures(length):
    """Each bin must depend on all the bits of a shingle. With 24 of them, a thousand of these pairs would be alike."""
    rng = np.random.default_rng(length)
    bins = signed([" ".join(map(str, row)) for row in rng.integers(10**15, size=(200_000 // length, length))]).bins()
    for band in Banding(14, 8).keys(bins).T:
        assert len(np.unique(band)) == len(band)
    assert abs((bins[1:] == bins[:-1]).mean() - 1 / 256) < 0.0005


def test_only_a_row_that_repeats_its_shingles_has_long_ones():
    rng = random.Random(0)
    bits = [" ".join(rng.choices("01", k=size)) for size in (100, 1000, 50_000)]
    prose = [" ".join(f"w{rng.randrange(999)}" for _ in range(size)) for size in (30, 100, 1000, 50_000)]
    assert signed(bits + prose).long_bins().any(1).tolist() == [True] * 3 + [False] * 4


@pytest.mark.parametrize("threshold", [0.5, 0.6, 0.7, 0.8, 0.9, 1])
def test_the_bands_fit_the_signature_and_find_most_pairs_at_the_threshold(threshold):
    banding = Banding.for_threshold(threshold)
    assert banding.bands * banding.bins_each <= 256
    assert 1 - (1 - threshold**banding.bins_each) ** banding.bands >= 0.92
    assert threshold != 0.8 or banding == Banding(14, 8)
