import random
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from shardmill import DataError
from shardmill.loaders import LengthBuckets, Packed, PadCollator, Records, RecordWriter, ResumableLoader, SftExamples
from shardmill.loaders.packing.packed import best_fit_decreasing
from tests.helpers import stored


def store(path, lengths):
    with RecordWriter(path) as writer:
        writer.add_items({"input_ids": list(range(1, length + 1)), "length": length} for length in lengths)
    return Records(path)


def test_the_real_eos_is_trained_and_padding_is_not(examples):
    dataset = SftExamples(examples)
    batch, rows = (
        next(iter(DataLoader(dataset, 5))),
        list(zip(stored(examples), stored(examples, column="mask"), strict=True))[:5],
    )
    width = -(-max(len(ids) for ids, _ in rows) // 8) * 8
    assert dataset.pad_id == rows[0][0][-1] == 0
    for number, (ids, mask) in enumerate(rows):
        padding = width - len(ids)
        assert batch["input_ids"][number].tolist() == ids + [0] * padding
        assert batch["labels"][number].tolist() == np.where(mask, ids, -100).tolist() + [-100] * padding
        assert batch["attention_mask"][number].tolist() == [1] * len(ids) + [0] * padding


@pytest.mark.parametrize("packed", [False, True])
def test_every_rank_knows_the_global_count_of_trained_tokens(examples, packed):
    dataset = Packed(SftExamples(examples), 256) if packed else SftExamples(examples)
    loaders = [ResumableLoader(dataset, 7, rank=rank, world_size=2) for rank in range(2)]
    for shares in zip(*loaders, strict=True):
        counted = sum(int((share["labels"][:, 1:] != -100).sum()) for share in shares)
        assert [loader.trained_tokens for loader in loaders] == [counted] * 2


def test_packing_is_best_fit_decreasing():
    rng = random.Random(0)
    for capacity in (rng.randint(1, 300) for _ in range(200)):
        lengths, gaps = [rng.randint(1, rng.randint(1, capacity)) for _ in range(rng.randint(1, 80))], []
        for length in sorted(lengths, reverse=True):
            if (gap := min((gap for gap in gaps if gap >= length), default=capacity)) < capacity:
                gaps.remove(gap)
            gaps.append(gap - length)
        loads = np.bincount(best_fit_decreasing(np.array(lengths), capacity), lengths)
        assert sorted(capacity - loads) == sorted(gaps)


@pytest.mark.parametrize("capacity", [8, 9])
def test_four_examples_make_two_packs(tmp_path, capacity):
    packed = Packed(store(tmp_path, [4] * 4), capacity)
    assert len(packed) == 2
    assert {name: value.tolist() for name, value in packed[1].items()} == {
        "input_ids": [1, 2, 3, 4] * 2,
        "labels": [-100, 2, 3, 4] * 2,
        "position_ids": [0, 1, 2, 3] * 2,
        "cu_seqlens": [0, 4, 8],
    }


def test_an_example_is_never_split(tmp_path):
    records = store(tmp_path, [13, 4])
    with pytest.raises(DataError, match="13 tokens.*never split"):
        Packed(records, 10)
    packed = Packed(records, 10, too_long="drop")
    assert (packed.dropped, [len(pack["input_ids"]) for pack in packed]) == (1, [4])


def test_a_packed_batch_has_the_loss_of_its_examples(examples):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=600,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.5,
    )
    model, dataset = LlamaForCausalLM(config).eval(), SftExamples(examples)
    packed = Packed(dataset, 600)
    packs = [len(packed) - 1, len(packed) - 9]
    batch, members = packed.take(packs), np.concatenate([packed.members(pack) for pack in packs])
    assert len(members) > 10
    count = {"num_items_in_batch": int((batch["labels"] != -100).sum()), "use_cache": False}
    apart = sum(model(**{name: value[None] for name, value in dataset[n].items()}, **count).loss for n in members)
    together = model(batch["input_ids"], labels=batch["labels"], position_ids=batch["position_ids"], **count).loss
    torch.testing.assert_close(together, apart)
    assert abs(model(batch["input_ids"], labels=batch["labels"], **count).loss - apart) > 0.001


@pytest.mark.parametrize("settings", [{"batch_size": 16}, {"max_tokens": 8192}])
def test_buckets_waste_little_and_change_each_epoch(settings):
    lengths = np.random.default_rng(0).lognormal(6, 0.8, 40000).astype(int).clip(1, 2048)
    loader = ResumableLoader(range(40000), LengthBuckets(lengths, **settings), collate_fn=list)
    first, second = list(loader), list(loader)
    padded = np.array([len(batch) * -(-lengths[batch].max() // 8) * 8 for batch in first])
    seen = list(chain(*first))
    assert len(set(seen)) == len(seen) > 39000
    assert lengths[seen].sum() > 0.95 * padded.sum()
    assert padded.max() <= settings.get("max_tokens", np.inf)
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < 5
    assert abs(np.corrcoef(range(len(first)), [lengths[batch].mean() for batch in first])[0, 1]) < 0.1


def test_the_collator_keeps_packs_apart_when_a_framework_has_made_them_plain_dicts(examples):
    packed = Packed(SftExamples(examples), 256)
    batch = PadCollator()(
        [{name: packed[n][name] for name in ("input_ids", "labels", "position_ids")} for n in (0, -1)]
    )
    np.testing.assert_equal(
        *({name: np.asarray(value) for name, value in each.items()} for each in (batch, packed.take([0, -1])))
    )
