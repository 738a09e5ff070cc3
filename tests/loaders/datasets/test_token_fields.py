"""Records' loss masks and other per-token arrays, in packs and in padded batches."""

import numpy as np
import pytest
import torch

from shardmill import DataError, UsageError
from shardmill.loaders import Packed, PadCollator, Records, RecordWriter, ResumableLoader

MASKS = ["completion_mask", "loss_mask", "assistant_masks"]


@pytest.fixture
def store(tmp_path):
    def write(*records):
        with RecordWriter(tmp_path / "store") as writer:
            writer.add_items({"length": len(record.get("input_ids", [0])), **record} for record in records)
        return Records(tmp_path / "store")

    return write


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("as_array", [list, lambda values: np.array(values, bool)])
def test_a_pack_trains_only_what_the_mask_allows(store, mask, as_array):
    records = store(
        {"input_ids": np.array([1, 2, 3, 4], "u2"), mask: as_array([0, 0, 1, 1])},
        {"input_ids": [5, 6, 7], mask: as_array([1, 0, 1]), "labels": [5, 6, 9]},
        {"input_ids": [8, 9]},
    )
    loader = ResumableLoader(Packed(records, 9), 1)
    [batch] = loader
    assert batch["labels"].tolist() == [[-100, -100, 3, 4, -100, -100, 9, -100, 9]]
    assert batch[mask].tolist() == (batch["labels"] != -100).tolist()
    assert loader.trained_tokens == 4


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(
    ("flat", "labels"), [(False, [[-100, -100, 3], [-100, 5, -100]]), (True, [[-100, -100, 3, -100, 5]])]
)
def test_unpacked_records_are_masked_too(store, mask, flat, labels):
    records = store({"input_ids": [1, 2, 3], mask: [0, 0, 1]}, {"input_ids": [4, 5], mask: [0, 1]})
    loader = ResumableLoader(records, 2, shuffle=False, collate_fn=PadCollator(multiple_of=1, flat=flat))
    assert next(iter(loader))["labels"].tolist() == labels
    assert loader.trained_tokens == 2


def with_arrays(ids):
    """Each array tells the id that it belongs to."""
    return {
        "input_ids": ids,
        "advantages": np.array(ids, "f4") / 2,
        "top_ids": [[n, n] for n in ids],
        "embedding": [0.5, 0.5, 0.5],
        "words": list(map(str, ids)),
    }


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_other_arrays_stay_beside_their_ids(store, packed, flat):
    records = store(*map(with_arrays, ([1, 2, 3], [4, 5, 6, 7], [8, 9], [10, 11, 12])))
    dataset = Packed(records, 5) if packed else records
    batch = next(iter(ResumableLoader(dataset, len(dataset), collate_fn=PadCollator(flat=flat))))
    torch.testing.assert_close(batch["advantages"], batch["input_ids"].float() / 2)
    assert batch["top_ids"].equal(batch["input_ids"][..., None].repeat(1, 1, 2))
    assert not batch.keys() & {"embedding", "words", "length"}


def test_a_mask_that_few_records_have_is_honoured(store):
    records = [{"input_ids": [1, 2, 3]} for _ in range(200)]
    records[1]["loss_mask"] = [0, 0, 1]
    assert Packed(store(*records), 3).take([0, 1])["labels"].tolist() == [[-100, 2, 3], [-100, -100, 3]]


def test_a_records_own_padding_is_neither_trained_nor_seen():
    batch = PadCollator(multiple_of=1)([{"input_ids": [0, 1, 2], "attention_mask": [0, 1, 1]}])
    assert batch["labels"].tolist() == [[-100, 1, 2]]
    assert batch["attention_mask"].tolist() == [[0, 1, 1]]


def test_a_pack_drops_an_attention_mask_of_ones(store):
    assert "attention_mask" not in Packed(store({"input_ids": [1, 2], "attention_mask": [1, 1]}), 4).take([0])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 2], "weights": [1, 1], "loss_mask": [1]}, "its loss_mask is not a list of as many"),
        ({"input_ids": [1, 2], "weights": [1, 1], "attention_mask": [1, 0]}, "padded already"),
        ({"input_ids": [1, 2], "weights": [1, 1], "position_ids": [0, 0]}, "position_ids of its own"),
        ({"input_ids": [1, 2], "weights": [1, 1], "labels": 1}, "one for each token"),
        ({"input_ids": [1, 2], "weights": [1]}, "has no 'weights' of that length"),
        ({"input_ids": [1, 2]}, "has no 'weights' of that length"),
        ({"ids": [1, 2]}, "needs `input_ids`.*'ids'"),
    ],
)
def test_a_record_that_cannot_be_packed_is_named(store, record, message):
    sound = [{"input_ids": [1] * length, "weights": [1] * length} for length in (3, 4)]
    with pytest.raises(DataError, match=f"Record 2 cannot be packed.*{message}"):
        Packed(store(*sound, record), 9)[0]


def test_the_collator_says_what_it_lacks():
    with pytest.raises(UsageError, match="needs `input_ids`.*'pixel_values'"):
        PadCollator()([{"pixel_values": torch.zeros(3)}])


@pytest.mark.parametrize("labels", [[2, 3], [1, 2, 3, 4]])
def test_labels_of_another_length_than_the_ids_are_refused(labels):
    with pytest.raises(DataError, match="3 tokens, and its labels"):
        PadCollator()([{"input_ids": [1, 2, 3], "labels": labels}])
