import pickle
import random
import warnings

import numpy as np
import pytest
from torch.utils.data import Subset

import shardmill
from shardmill import DataError, UsageError
from shardmill.formats.foreign import megatron
from shardmill.loaders import Mixture, Packed, ResumableLoader, SftExamples, TokenDocuments
from shardmill.loaders.packing import chunks
from shardmill.loaders.packing import packed as packing
from tests.helpers import HERE


@pytest.fixture
def counting(tmp_path):
    """Documents of these lengths, whose ids count up through the whole stream."""

    def make(lengths):
        lengths, folder = np.array(lengths), tmp_path / "megatron"
        folder.mkdir()
        np.arange(lengths.sum(), dtype="<i4").tofile(folder / "train.bin")
        blocks = megatron.index_blocks(len(lengths), "<i4", lambda: iter([lengths]))
        (folder / "train.idx").write_bytes(b"".join(map(bytes, blocks)))
        return TokenDocuments(
            shardmill.import_(folder, format="megatron", vocab_size=2**30, out=tmp_path / "set", **HERE).path
        )

    return make


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_FEWEST_PACKS", 32)
    monkeypatch.setattr(chunks, "_MOST_PACKS", 32)


def sequences(packs):
    """Each one's first id and length, after checking that every token is in one."""
    found = []
    for pack in packs:
        assert 0 < len(pack["input_ids"]) <= packs.capacity
        for ids in np.split(pack["input_ids"].numpy(), pack["cu_seqlens"][1:-1].numpy()):
            assert (np.diff(ids) == 1).all()
            found.append((int(ids[0]), len(ids)))
    firsts, lengths = np.array(sorted(found)).T
    assert (firsts == lengths.cumsum() - lengths).all()
    assert lengths.sum() == round(packs.fill * len(packs) * packs.capacity)
    return sorted(found)


def cut_only_where_too_long(lengths, capacity):
    starts = np.cumsum(lengths) - lengths
    return [
        (s + at, min(n - at, capacity)) for s, n in zip(starts, lengths, strict=True) for at in range(0, n, capacity)
    ]


@pytest.mark.parametrize("in_stretches", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_only_documents_beyond_the_capacity_are_split_and_no_token_is_lost(counting, short_chunks, seed, in_stretches):
    rng, capacity = random.Random(seed), (16, 40, 64)[seed]
    lengths = [int(rng.lognormvariate(2.5, 1)) + 1 for _ in range(6000)] + [capacity, 2 * capacity, 5000]
    lengths[1000:1300] = [capacity * 6 // 10] * 300  # a file of another kind
    documents = counting(lengths)
    packs = pickle.loads(pickle.dumps(Packed(documents, capacity, in_stretches=in_stretches)))
    found, expected = sequences(packs), cut_only_where_too_long(lengths, capacity)
    assert sum(length for _, length in found) == sum(lengths)
    assert {own for own in zip(np.cumsum(lengths) - lengths, lengths, strict=True) if own[1] <= capacity} <= set(found)
    assert found == expected or (in_stretches and len(found) < 1.05 * len(expected))
    assert packs.fill > (0.7 if in_stretches else 0.99)
    assert packs.dropped == 0
    loader = ResumableLoader(packs, 8)
    assert (next(iter(loader))["labels"] != -100).sum() == loader.trained_tokens
    assert packs.lengths.sum() == sum(lengths)


@pytest.mark.parametrize(("usual", "odd"), [(5, 11), (11, 20)])
def test_a_chunk_unlike_the_sample_has_documents_cut_and_says_so(counting, short_chunks, monkeypatch, usual, odd):
    monkeypatch.setattr(chunks, "_SAMPLED_CHUNKS", 1)
    region = [usual] * (2200 // usual) + [odd] * (2200 // odd)
    packs = Packed(counting(region * 8), 20, in_stretches=True)
    with pytest.warns(UserWarning, match="some were cut"):
        assert len(sequences(packs)) > 8 * len(region)


@pytest.mark.filterwarnings("ignore:A chunk of documents is so unlike")
@pytest.mark.parametrize("seed", range(8))
def test_every_chunk_has_room_for_a_transforms_tokens(counting, short_chunks, monkeypatch, seed):
    monkeypatch.setattr(chunks, "_SAMPLED_CHUNKS", 1)
    rng = random.Random(seed)
    capacity = rng.choice([16, 40, 64])
    added = rng.choice([1, capacity // 8])
    longest = capacity - added
    kinds = [longest, *rng.sample([2, longest // 2, longest + 1, 9 * longest + 1], 2), 1]
    lengths = [length for length in kinds for _ in range(10 * capacity // length + 1)] * 8  # each chunk is of one kind
    packs = Packed(
        counting(lengths),
        capacity,
        transform=lambda ids, _: [*ids, *[2**29] * added],
        added_tokens=added,
        in_stretches=True,
    )
    assert len(packs) > 3 * packs.packs_in_a_stretch
    served = [pack["input_ids"].numpy() for pack in packs]
    assert 0 < min(map(len, served)) <= max(map(len, served)) <= capacity
    ids = np.concatenate(served)
    assert np.array_equal(np.sort(ids[ids != 2**29]), np.arange(sum(lengths)))
    assert (ids == 2**29).sum() == added * sum(len(pack["cu_seqlens"]) - 1 for pack in packs)


def test_chunks_refuse_at_once_a_transform_that_would_leave_them_half_empty(counting, short_chunks, monkeypatch):
    monkeypatch.setattr(chunks, "_SAMPLED_CHUNKS", 1)
    with pytest.raises(UsageError, match="an eighth of the capacity, and not 6 of 40"):
        Packed(counting([7, 3] * 1000), 40, transform=lambda ids, _: ids, added_tokens=6, in_stretches=True)


def test_opening_reads_only_a_sample_of_many_documents(counting, short_chunks, monkeypatch):
    monkeypatch.setattr(packing, "MOST_PACKED_AT_ONCE", 1000)
    read, pieces = [], chunks.Chunks._pieces
    monkeypatch.setattr(chunks.Chunks, "_pieces", lambda self, n: read.append(n) or pieces(self, n))
    packs = Packed(documents := counting([7, 3] * 30_000), 16)
    assert packs.packs_in_a_stretch
    assert len(read) == 64
    assert "lengths" not in vars(documents)
    with warnings.catch_warnings(action="error"):
        assert packs[-1]["input_ids"].max() > 30_000


@pytest.mark.parametrize("wrap", [lambda packs: packs, lambda packs: Mixture([Subset(packs, range(9))], [1], 40)])
def test_a_state_from_before_chunks_goes_on_with_its_own_packs(tokens, monkeypatch, wrap):
    released = ResumableLoader(wrap(Packed(TokenDocuments(tokens), 200, "error")), 2)
    next(iter(released))
    state = {name: value for name, value in released.state_dict().items() if name not in ("step", "waypoints")}
    state["version"] = 1
    monkeypatch.setattr(packing, "MOST_PACKED_AT_ONCE", 10)
    for _ in range(2):
        loader = ResumableLoader(wrap(Packed(TokenDocuments(tokens), 200)), 2)
        loader.load_state_dict(state)
        assert next(iter(loader))["input_ids"].equal(next(iter(released))["input_ids"])
        state = loader.state_dict()


def test_wrapped_documents_are_split_too_and_examples_never(counting, examples):
    documents = counting([3, 9, 4])
    assert sequences(Packed(Subset(documents, [0, 1]), 4)) == [(0, 3), (3, 4), (7, 4), (11, 1)]
    assert Packed(documents, 4, "drop").dropped == 1
    assert Packed(documents, 4, "drop").signature != Packed(documents, 4).signature
    with pytest.raises(DataError, match="has 9 tokens"):
        Packed(documents, 4, "error")
    with pytest.raises(UsageError, match='"split" for TokenDocuments'):
        Packed(SftExamples(examples), 4, "split")
