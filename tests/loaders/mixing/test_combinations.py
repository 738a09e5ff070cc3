"""Our datasets under subclasses, wrappers and mixtures."""

import random
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import shardmill
from shardmill import DataError, UsageError
from shardmill.loaders import (
    Mixture,
    Packed,
    PadCollator,
    RandomWindows,
    ResumableLoader,
    ResumableSampler,
    SftExamples,
    TarImages,
    TokenWindows,
)
from tests.helpers import HERE, number_of, picture, write_bank, write_samples, write_tar
from tests.loaders.test_loader import endless


class Shifted(RandomWindows):
    def __getitem__(self, index):
        return tuple(part + 1000 for part in super().__getitem__(index))


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, range(8)), lambda d: Mixture([d], [1], 12)])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclasss_getitem_is_called_in_the_right_epoch(tokens, wrap, workers):
    ours, theirs = (
        [inputs for inputs, _ in islice(endless(ResumableLoader(wrap(kind(tokens, 4, 8)), 4, num_workers=n)), 5)]
        for kind, n in ((RandomWindows, 0), (Shifted, workers))
    )
    assert torch.stack(theirs).equal(torch.stack(ours) + 1000)


def test_a_subclass_is_heeded_by_packs_and_by_the_count_of_trained_tokens(examples):
    class LastOnly(SftExamples):
        def __getitem__(self, index):
            example = super().__getitem__(index)
            example["labels"][:-1] = -100
            return example

    packed = Packed(LastOnly(examples), 300)
    loader = ResumableLoader(packed, 2, shuffle=False)
    members = len(packed.members(0)) + len(packed.members(1))
    assert (next(iter(loader))["labels"] != -100).sum() == loader.trained_tokens == members


def test_a_subclass_may_build_its_items_on_a_batch(tokens):
    class Fours(TokenWindows):
        def __getitem__(self, index):
            return self.batch(4 * index, 4)

        def __len__(self):
            return self.size // 4

    wanted = TokenWindows(tokens, 8).batch(0, 8).reshape(2, 4, 9)
    assert Fours(tokens, 8)[1].equal(wanted[1])
    assert next(iter(ResumableLoader(Fours(tokens, 8), 2, shuffle=False))).equal(wanted)


def test_the_default_order_of_a_mixture_uses_a_source_up_before_repeating_it():
    mixture = Mixture([range(10**6, 10**6 + 50_000), range(4763)], [0.5, 0.5], 40_000)
    orders = [torch.stack(list(islice(ResumableLoader(mixture, 20, seed), 400))) for seed in (0, 1)]
    for batches in orders:
        assert (batches < 4763).sum(1).tolist() == [10] * 400
        assert len(batches.unique()) == 8000
    assert not orders[0].equal(orders[1])
    assert [mixture[index] for index in islice(ResumableSampler(mixture, 20, seed=1), 20)] == orders[1][0].tolist()


def test_no_source_repeats_early_for_any_sizes_weights_and_epochs():
    rng = random.Random(0)
    for _ in range(60):
        sizes = [rng.randint(1, 30) for _ in range(rng.randint(1, 6))]
        weights = [1, *(rng.choice([0, 1, 3, rng.random()]) for _ in sizes[1:])]
        mixture = Mixture([range(n * 100, n * 100 + size) for n, size in enumerate(sizes)], weights, rng.randint(1, 90))
        loader = ResumableLoader(mixture, len(mixture), rng.randrange(99), collate_fn=list)
        drawn = list(chain(*islice(endless(loader), 3)))
        in_order = [mixture.take(range(len(mixture)), epoch).tolist() for epoch in range(3)]
        assert [sample // 100 for sample in drawn] == [sample // 100 for sample in chain(*in_order)]
        for source, size in enumerate(sizes):
            own = [sample for sample in drawn if sample // 100 == source]
            assert all(max(Counter(own[at : at + size]).values()) == 1 for at in range(0, len(own), size))


def test_a_state_of_the_plain_shuffle_stays_in_it_when_it_is_saved_again():
    mixture = Mixture([range(50), range(100, 130)], [1, 1], 60)
    state = ResumableLoader(mixture, 6).state_dict() | {"version": 1}
    del state["order"]["within_sources"]
    seen = []
    for _ in range(10):
        loader = ResumableLoader(mixture, 6)
        loader.load_state_dict(state)
        seen += next(iter(loader)).tolist()
        state = loader.state_dict()
    assert seen == [mixture[int(index)] for index in chain(*ResumableLoader(range(60), 6))]


def test_trained_tokens_are_counted_through_pytorchs_wrappers(tokens, examples):
    windows, tuned = TokenWindows(tokens, 8), SftExamples(examples)
    for dataset, count in (
        (Subset(windows, [5, 1, 7]), 24),
        (ConcatDataset([Subset(windows, [0]), Subset(windows, [3, 4])]), 24),
        (Subset(RandomWindows(tokens, 8, 9), range(3)), 24),
        (Subset(Shifted(tokens, 8, 9), range(3)), 24),
        (Subset(tuned, [5, 1, 7]), sum(int((tuned[n]["labels"][1:] != -100).sum()) for n in (5, 1, 7))),
    ):
        next(iter(loader := ResumableLoader(dataset, 3)))
        assert loader.trained_tokens == count
    next(iter(loader := ResumableLoader(["a"], 1)))
    with pytest.raises(UsageError, match="no ids or `labels`"):
        _ = loader.trained_tokens


def test_a_subsets_negative_indices_are_counted_and_traced_as_they_are_served(examples):
    tuned = SftExamples(examples)
    loader = ResumableLoader(Subset(tuned, [-1, -7]), 2, shuffle=False)
    assert (next(iter(loader))["labels"][:, 1:] != -100).sum() == loader.trained_tokens
    assert [sample.rows[0].row for sample in loader.trace(0)] == [len(tuned) - 1, len(tuned) - 7]


def test_packed_and_unpacked_examples_are_not_mixed(examples):
    plain = SftExamples(examples)
    packed = Packed(plain, 300)
    for mix in (
        lambda: Mixture([packed, plain], [1, 1], 9),
        lambda: Mixture([Subset(plain, [0]), Mixture([packed], [1], 9)], [1, 1], 9),
        lambda: PadCollator()([plain[0], packed[0]]),
        lambda: PadCollator()([packed[0], plain[0]]),
    ):
        with pytest.raises(UsageError, match="Pack every source"):
            mix()
    with pytest.raises(UsageError, match="packs already"):
        Packed(packed, 900)


class TestImages:
    @pytest.fixture
    def index(self, tmp_path):
        members = [(f"{n:03d}.{field}", picture(n)) for n in range(6) for field in ("jpg", "txt")[: 1 + (n % 3 > 0)]]
        return shardmill.index(write_tar(tmp_path / "a.tar", members), out=tmp_path / "index", **HERE).path

    def test_evaluation_refuses_substitutes(self, index):
        images = TarImages(index, bad_images="substitute")
        for dataset in (images, Subset(images, [0]), Mixture([images], [1], 9)):
            with pytest.raises(UsageError, match="evaluate=True.*substitute"):
                ResumableLoader(dataset, 1, evaluate=True)

    def test_missing_decides_on_a_sample_without_a_field(self, index, tmp_path):
        with pytest.raises(DataError, match="2 of 6 rows.*'000' has no 'txt'.*optional_fields"):
            TarImages(index, fields=["txt"])
        kept = TarImages(index, number_of, fields=["txt"], missing="drop")
        assert [(number, list(fields)) for number, _, fields in kept] == [(n, ["txt"]) for n in (1, 2, 4, 5)]
        shardmill.bank(index, write_bank(tmp_path / "b.pt", [5, 3, 77, 1]), name="b", **HERE)
        both = TarImages(index, number_of, ["b"], "drop", fields=["txt"])
        assert [(number, both.targets["b"][row][0]) for number, row, _ in both] == [(5, 5), (1, 1)]

    def test_optional_fields_keep_every_row_and_so_the_states_of_version_1(self, index):
        images = TarImages(index, optional_fields=["txt"])
        assert [len(fields) for _, _, fields in images] == [0, 1, 1, 0, 1, 1]
        assert images.signature == TarImages(index).signature
        assert images.signature != TarImages(index, fields=["txt"], missing="drop").signature

    def test_a_bank_that_covers_only_the_old_samples_is_warned_of(self, tmp_path, recwarn):
        index = shardmill.index(write_samples(tmp_path / "a.tar", range(24)), out=tmp_path / "grown", **HERE).path
        shardmill.bank(index, write_bank(tmp_path / "b.pt", range(24)), name="b", **HERE)
        TarImages(index, banks=["b"])
        assert not [warning for warning in recwarn if "covers" in str(warning.message)]
        shardmill.index(write_samples(tmp_path / "b.tar", range(24, 32)), out=index, append=True, **HERE)
        with pytest.warns(UserWarning, match="'b' covers 24 of the 32 samples"):
            assert len(TarImages(index, banks=["b"])) == 24

    def test_a_subclass_that_returns_the_vector_can_be_mixed_and_collated(self, index, tmp_path):
        class WithVector(TarImages):
            def __getitem__(self, index):
                image, row = super().__getitem__(index)
                return np.array(image), self.targets["b"][row]

        shardmill.bank(index, write_bank(tmp_path / "b.pt", range(6)), name="b", **HERE)
        images = WithVector(index, banks=["b"])
        pixels, vectors = next(iter(ResumableLoader(Mixture([images, images], [1, 1], 12), 12)))
        assert (pixels[:, 5, 5, 0] / 10).round().equal(vectors[:, 0].float())
