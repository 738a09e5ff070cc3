"""`max_epochs` over sources that share rows, and mixtures inside other datasets."""

import random
from collections import Counter

import numpy as np
import pytest
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import UsageError
from shardmill.loaders import (
    LengthBuckets,
    Mixture,
    Packed,
    RandomWindows,
    ResumableLoader,
    ResumableSampler,
    Schedule,
    TokenDocuments,
    TokenWindows,
)
from tests.helpers import HERE, write_texts


@pytest.fixture(scope="module")
def path(tmp_path_factory, tiny, texts):
    folder = tmp_path_factory.mktemp("overlap")
    made = shardmill.tokenize(
        write_texts(folder / "a.jsonl", texts), tokenizer=tiny, out=folder / "set", val_ratio=0.2, **HERE
    ).path
    for name, condition in {"long": "length > 40", "short": "not long", "longest": "length > 60"}.items():
        shardmill.select(made, name=name, where=condition, **HERE)
    return made


def briefly(*sources, max_epochs=1):
    """Far less than an epoch of each."""
    named = dict(zip("abc", sources, strict=False))
    return Schedule(named, [(len(named), dict.fromkeys(named, 1))], max_epochs=max_epochs)


KINDS = {
    "documents": TokenDocuments,
    "windows": lambda path, split: TokenWindows(path, 16, split),
    "packs": lambda path, split: Packed(TokenDocuments(path, split), 64),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("splits", [("train", "long"), ("long", "longest"), ("train", "train")])
def test_sources_that_share_rows_count_together(path, kind, splits):
    sources = [KINDS[kind](path, split) for split in splits]
    with pytest.raises(UsageError, match="in 'a', 'b', so the schedule could serve a row 2 times"):
        briefly(*sources)
    assert len(briefly(*sources, max_epochs=2)) == 2


@pytest.mark.parametrize("kind", KINDS)
def test_disjoint_selections_and_splits_do_not(path, kind):
    assert len(briefly(*(KINDS[kind](path, split) for split in ("long", "short", "val")))) == 3


def test_windows_and_packs_of_the_same_rows_count_together(path):
    with pytest.raises(UsageError, match="could serve a row 2 times"):
        briefly(TokenWindows(path, 16, documents=True), Packed(TokenDocuments(path, "long"), 17))


def test_packs_of_disjoint_subsets_do_not(path):
    halves = (Subset(TokenDocuments(path), range(first, 100, 2)) for first in range(2))
    assert len(briefly(*(Packed(half, 64) for half in halves))) == 2


def test_overlapping_windows_count_as_passes(path):
    assert len(briefly(TokenWindows(path, 16, stride=16))) == 1, "each token is a target once"
    with pytest.raises(UsageError, match="could serve a row 4 times"):
        briefly(TokenWindows(path, 16, stride=4))


@pytest.mark.parametrize("seed", range(30))
def test_wrapped_sources_are_refused_just_if_a_whole_pass_repeats_an_item(seed):
    rng, items = random.Random(seed), range(60)

    def part():
        start = rng.randrange(55)
        return Subset(items, rng.choice([range(start, start + 5), rng.choices(range(-60, 60), k=3)]))

    def source():
        joined = ConcatDataset([part(), part()])
        return rng.choice([part(), joined, Subset(joined, range(1, 5)), Subset(joined, [5, 0])])

    sources = source(), source()
    most = max(Counter(each[index] for each in sources for index in range(len(each))).values())
    assert len(briefly(*sources, max_epochs=most)) == 2
    if most > 1:
        with pytest.raises(UsageError, match=f"could serve a row {most} times"):
            briefly(*sources, max_epochs=most - 1)


def test_sources_that_repeat_by_themselves_are_refused(path):
    for source in (RandomWindows(path, 16, 99), Mixture([range(5)], [1], 99, allow_shuffle=True)):
        with pytest.raises(UsageError, match="max_epochs cannot hold for the source 'a'"):
            briefly(source)


SHUFFLERS = {
    "mixture": lambda inner: Mixture([inner, range(9)], [1, 1], 20),
    "schedule": lambda inner: Schedule({"a": Subset(inner, range(8))}, [(20, {"a": 1})]),
    "loader": lambda inner: ResumableLoader(ConcatDataset([inner, range(9)]), 2),
    "sampler": lambda inner: ResumableSampler(Subset(inner, range(8)), 2),
    "buckets": lambda inner: ResumableLoader(Subset(inner, range(8)), LengthBuckets(np.arange(8), 2), shuffle=False),
}
MIXES = {
    "mixture": lambda **options: Mixture([range(5)], [1], 20, **options),
    "schedule": lambda **options: Schedule({"a": range(5)}, [(20, {"a": 1})], **options),
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("shuffler", SHUFFLERS)
def test_nothing_shuffles_a_mixture_again_unless_it_allows_that(shuffler, mix):
    with pytest.raises(UsageError, match="allow_shuffle=True"):
        SHUFFLERS[shuffler](MIXES[mix]())
    assert len(SHUFFLERS[shuffler](MIXES[mix](allow_shuffle=True)))


def test_a_part_of_a_mixture_may_be_read_in_order():
    [batch] = ResumableLoader(Subset(MIXES["mixture"](), range(5)), 5, shuffle=False)
    assert sorted(batch.tolist()) == list(range(5))
