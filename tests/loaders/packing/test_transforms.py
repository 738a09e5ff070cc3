"""`Packed` with a transform that adds tokens."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from shardmill import DataError, UsageError
from shardmill.loaders import (
    Packed,
    Records,
    RecordWriter,
    ResumableLoader,
    ResumableSampler,
    Schedule,
    SftExamples,
    TokenDocuments,
)
from tests.helpers import stored
from tests.loaders.growing import plain

PREFIX, SUFFIX, MIDDLE = 1000, 1001, 1002


def fill_in_the_middle(ids, rng):
    if rng.random() < 0.3:
        return ids
    start, stop = sorted(rng.integers(len(ids) + 1, size=2))
    return [PREFIX, *ids[:start], SUFFIX, *ids[stop:], MIDDLE, *ids[start:stop]]


def undone(ids):
    if ids[0] != PREFIX:
        return ids
    suffix, middle = ids.index(SUFFIX), ids.index(MIDDLE)
    return ids[1:suffix] + ids[middle + 1 :] + ids[suffix + 1 : middle]


def sequences_of(pack, name="input_ids"):
    return [part.tolist() for part in pack[name].tensor_split(pack["cu_seqlens"][1:-1].tolist())]


@pytest.mark.parametrize("how", ["whole", "in chunks", "subset"])
def test_each_piece_is_transformed_within_its_pack_and_no_token_is_lost(tokens, how):
    documents = Subset(TokenDocuments(tokens), range(300)) if how == "subset" else TokenDocuments(tokens)
    packs = Packed(documents, 40, transform=fill_in_the_middle, added_tokens=3, in_stretches=how == "in chunks")
    loader, found = ResumableLoader(packs, 1, collate_fn=list), []
    for [pack] in loader:
        assert len(pack["input_ids"]) <= 40
        assert loader.trained_tokens == len(pack["input_ids"]) - len(sequences_of(pack))
        assert sequences_of(pack, "labels") == [[-100, *ids[1:]] for ids in sequences_of(pack)]
        found += sequences_of(pack)
    assert sorted(map(undone, found)) == sorted(
        ids[at : at + 37] for ids in stored(tokens) for at in range(0, len(ids), 37)
    )
    assert 0.6 < np.mean([ids[0] == PREFIX for ids in found]) < 0.8


def test_it_depends_on_the_seed_the_epoch_and_the_sequence_alone(tokens):
    def packs(seed=0):
        return Packed(TokenDocuments(tokens), 40, transform=fill_in_the_middle, added_tokens=3, seed=seed)

    loader = ResumableLoader(packs(), 8, shuffle=False, collate_fn=plain)
    first, second = list(loader), list(loader)
    assert first != second != list(ResumableLoader(packs(1), 8, shuffle=False, collate_fn=plain)) != first
    sampler = ResumableSampler(own := packs(), 8, shuffle=False)
    with_workers = DataLoader(own, 8, sampler=sampler, collate_fn=plain, num_workers=1, persistent_workers=True)
    assert [list(with_workers), list(with_workers)] == [first, second]
    with pytest.raises(DataError, match="transform's seed 0"):
        ResumableLoader(packs(1), 8, shuffle=False).load_state_dict(loader.state_dict())


def test_a_schedules_state_is_refused_once_a_source_has_a_transform(tokens):
    def loader(**options):
        return ResumableLoader(Schedule({"a": Packed(TokenDocuments(tokens), 40, **options)}, [(9, {"a": 1})]), 1)

    (without := loader()).skip(1)
    with pytest.raises(DataError, match="transform's seed None"):
        loader(transform=lambda ids, _: ids[::-1]).load_state_dict(without.state_dict())


def test_the_count_of_trained_tokens_draws_what_the_batch_has_drawn(tokens):
    packs = Packed(TokenDocuments(tokens), 40, transform=lambda ids, _: ids[: np.random.randint(1, 40)])
    loader = ResumableLoader(packs, 20, seed_samples=True)
    assert all(loader.trained_tokens == (batch["labels"] != -100).sum() for batch in loader)


def test_an_examples_labels_and_fields_come_from_the_transform(examples, tmp_path):
    def with_a_tag(example, rng):
        filler = {"input_ids": 7, "labels": -100, "loss_mask": 0, "weights": 0.5}
        return {name: np.insert(example[name], 0, filler[name]) for name in filler if name in example}

    examples = SftExamples(examples)
    packs = Packed(examples, 201, transform=with_a_tag, added_tokens=1)
    assert sequences_of(packs[0], "labels") == [[-100, *examples[row]["labels"].tolist()] for row in packs.members(0)]
    with RecordWriter(tmp_path) as writer:
        writer.add_items([{"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1], "weights": [1.0, 2.0, 3.0], "length": 3}])
    [pack] = Packed(Records(tmp_path), 4, transform=with_a_tag, added_tokens=1)
    assert (pack["labels"].tolist(), pack["weights"].tolist()) == ([-100, -100, -100, 3], [0.5, 1, 2, 3])
    with pytest.raises(UsageError, match="dropped 'labels', without which every token"):
        Packed(examples, 200, transform=lambda example, _: {"input_ids": example["input_ids"]})[0]
    with pytest.raises(DataError, match="capacity of 3 less 1 added_tokens"):
        Packed(Records(tmp_path), 3, transform=with_a_tag, added_tokens=1)
    with pytest.raises(DataError, match="its loss_mask is not a list of as many"):
        Packed(Records(tmp_path), 4, transform=lambda example, _: example | {"input_ids": [1] * 4}, added_tokens=1)[0]


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda ids, _: [1, 2, 3, 4, *ids], "added 4 tokens to row .*; added_tokens is 3"),
        (lambda ids, _: None, "must give one or more token ids"),
        (lambda ids, _: torch.tensor(ids) / 2, "must give one or more token ids"),
        (None, "added_tokens is for a transform"),
    ],
)
def test_a_transform_that_breaks_its_word_is_refused(tokens, transform, message):
    with pytest.raises(UsageError, match=message):
        Packed(TokenDocuments(tokens), 40, transform=transform, added_tokens=3)[0]
