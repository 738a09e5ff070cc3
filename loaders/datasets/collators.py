"""Padding and collating examples and packs. Both are registered with PyTorch, so `default_collate` pads them too."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from shardmill.base.arrays import Array, offsets_of
from shardmill.base.errors import DataError, require
from shardmill.formats.foreign.steps import trained_range
from shardmill.formats.rows.tokens import IGNORED
from shardmill.loaders.arguments import whole_number
from shardmill.loaders.datasets.token_fields import (
    LOSS_MASKS,
    ids_of,
    labels_of,
    per_token_names,
    require_no_padding,
    required_per_token,
)

MIXED_PACKS = "Packs and unpacked examples cannot share a batch, since only the latter take a mask. Pack every source."
Tensors = dict[str, torch.Tensor]
Batch = dict[str, Any]


class _MovableFalse(int):
    """False, for a loop that moves every value of a batch to a device. A tensor would break `torch.compile`'s graph."""

    def __repr__(self) -> str:
        return "False"

    def to(self, *_: object, **__: object) -> bool:
        return False

    cuda = cpu = to


class Example(Tensors):
    """One unpacked sequence: a dict of `input_ids` and `labels`, which also knows the id to pad with."""

    pad_id = 0


class Pack(Tensors):
    """Several sequences end to end: `input_ids`, `labels`, `position_ids`, `cu_seqlens` and per-token fields."""

    pad_id = 0

    @classmethod
    def of(cls, ids: Array, labels: Array, lengths: Array, pad_id: int) -> "Pack":
        offsets, labels = offsets_of(lengths), labels.astype(np.int64)
        labels[offsets[:-1]] = IGNORED  # or each sequence's last token would be trained to predict the next one's first
        positions = np.arange(len(ids)) - np.repeat(offsets[:-1], lengths)
        arrays = {
            "input_ids": ids.astype(np.int64),
            "labels": labels,
            "position_ids": positions,
            "cu_seqlens": offsets.astype(np.int32),
        }
        pack = cls({name: torch.from_numpy(array) for name, array in arrays.items()})
        pack.pad_id = pad_id
        return pack

    def add(self, name: str, parts: Sequence[torch.Tensor]) -> None:
        """Add a per-token field, from each sequence's part of it."""
        self[name] = _masked_at_starts(name, torch.cat(list(parts)), self["position_ids"])


def _masked_at_starts(name: str, values: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Set a loss mask to 0 at each sequence's first token, which nothing predicts. Other fields stay as they are."""
    return values.masked_fill(positions == 0, 0) if name in LOSS_MASKS else values


def _pad_id_for(examples: Sequence[Mapping[str, Any]], given: int | None) -> int:
    return getattr(examples[0], "pad_id", 0) if given is None else given


def _padded(rows: Sequence[Any], width: int, filler: int) -> torch.Tensor:
    batch = np.full((len(rows), width), filler, np.int64)
    for number, row in enumerate(rows):
        batch[number, : len(row)] = np.asarray(row)
    return torch.from_numpy(batch)


def _padded_fields(examples: Sequence[Mapping[str, Any]], width: int) -> Tensors:
    """The further per-token fields, padded with 0, or with -100 if they are labels too."""
    fields = {}
    for name in per_token_names(list(examples)):
        rows = [required_per_token(example, name) for example in examples]
        dtype = reduce(torch.promote_types, (row.dtype for row in rows))
        filler = IGNORED if str(name).endswith("labels") else 0
        fields[name] = torch.full((len(rows), width, *rows[0].shape[1:]), filler, dtype=dtype)
        for padded, row in zip(fields[name], rows, strict=True):
            padded[: len(row)] = row
    return fields


@dataclass(frozen=True)
class PadCollator:
    """A `collate_fn` that makes `input_ids`, `labels` and `attention_mask` for a causal language model.

    Examples are padded on the right to the longest, rounded up to a multiple of `multiple_of`.

    Packs get no mask, which would let their examples see each other. Their batch says where each sequence starts, in
    every form that an attention back end reads. With `flat=True`, packs or examples become one row with no padding,
    as models with convolutions or recurrent layers need.

    Loss masks go into the labels. The masks, and all other arrays that are as long as the ids, are padded too.
    """

    pad_id: int | None = None  # by default the dataset's, or 0 for records
    multiple_of: int = 8
    flat: bool = False

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> Batch:
        ids = list(map(ids_of, examples))
        if self.flat:
            return _collate_flat(examples)
        pad_id = _pad_id_for(examples, self.pad_id)
        if packs := sum("position_ids" in example for example in examples):
            require(packs == len(examples), MIXED_PACKS)
            return _collate_packs(examples, pad_id)
        lengths, multiple = torch.tensor(list(map(len, ids))), whole_number("multiple_of", self.multiple_of)
        width = -(-int(lengths.max()) // multiple) * multiple
        labels, attention_mask = list(map(labels_of, examples)), (torch.arange(width) < lengths[:, None]).long()
        for row, example in enumerate(examples):
            if (own_mask := example.get("attention_mask")) is not None:
                attention_mask[row, : len(own_mask)] = torch.tensor(np.asarray(own_mask) != 0)
        return {
            "input_ids": _padded(ids, width, pad_id),
            "labels": _padded(labels, width, IGNORED),
            "attention_mask": attention_mask,
            **_padded_fields(examples, width),
        }


@dataclass(frozen=True)
class StepsCollator:
    """A `collate_fn` that makes `(ids, mask_start)`, for trainers of the `steps` format.

    `mask_start` is each example's first trained position. Untrained tokens after the answer are trimmed.
    """

    pad_id: int | None = None
    multiple_of: int = 8

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
        starts, trimmed = [], []
        for example in examples:
            require("position_ids" not in example, "StepsCollator takes single examples, not packs.")
            if (trained := trained_range(labels_of(example) != IGNORED)) is None:
                raise DataError("One mask_start cannot describe an example with several answers. See --train-on last.")
            starts.append(trained[0])
            trimmed.append({"input_ids": example["input_ids"][: trained[1]]})
        pad_id = _pad_id_for(examples, self.pad_id)
        return PadCollator(pad_id, self.multiple_of)(trimmed)["input_ids"], torch.tensor(starts)


def _collate_packs(packs: Sequence[Mapping[str, Any]], pad_id: int) -> Batch:
    """A row for each pack, with the padding as a last, untrained sequence. `cu_seqlens` runs through all rows."""
    for pack in packs:
        require_no_padding(pack)
    width = max(len(pack["input_ids"]) for pack in packs)
    positions = _padded([pack["position_ids"] for pack in packs], width, 0)
    for row, pack in zip(positions, packs, strict=True):
        row[len(pack["input_ids"]) :] = torch.arange(width - len(pack["input_ids"]))
    boundaries = _boundaries(positions)
    return {
        "input_ids": _padded([pack["input_ids"] for pack in packs], width, pad_id),
        "labels": _padded(list(map(labels_of, packs)), width, IGNORED).masked_fill_(positions == 0, IGNORED),
        "position_ids": positions,
        "cu_seqlens": boundaries["cu_seq_lens_q"],
        **boundaries,
        **_padded_fields(packs, width),
    }


def _collate_flat(examples: Sequence[Mapping[str, Any]]) -> Batch:
    """A batch of one row without padding.

    It has no `cu_seqlens`, since hybrid models pass that name to their kernels themselves, and fail on a second one.
    """

    def joined(rows: Iterable[Any]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate([np.asarray(row, np.int64) for row in rows]))[None]

    for example in examples:
        require_no_padding(example)
    positions = joined(example.get("position_ids", np.arange(len(example["input_ids"]))) for example in examples)
    labels = joined(map(labels_of, examples))
    fields = {
        name: torch.cat([required_per_token(example, name) for example in examples])[None]
        for name in per_token_names(list(examples))
    }
    return {
        "input_ids": joined(example["input_ids"] for example in examples),
        "labels": labels.masked_fill(positions == 0, IGNORED),
        "position_ids": positions,
        "seq_idx": ((positions == 0).cumsum(1) - 1).int(),
        **_boundaries(positions),
        **{name: _masked_at_starts(name, values, positions) for name, values in fields.items()},
    }


def _boundaries(positions: torch.Tensor) -> Batch:
    """The arguments with which transformers keeps sequences apart.

    FlashAttention needs the offsets, which transformers infers only for a batch of one row. Eager and SDPA attention
    find them in `position_ids`, but only if there is no cache.
    """
    starts = torch.nonzero(positions.flatten() == 0).flatten()
    offsets = torch.cat([starts, torch.tensor([positions.numel()])]).int()
    longest = offsets.diff().max()  # a tensor, so that a loop can still move every value of a batch to its device
    return {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": longest,
        "max_length_k": longest,
        "use_cache": _MovableFalse(),
    }


default_collate_fn_map[Example] = default_collate_fn_map[Pack] = lambda items, **_: PadCollator()(items)
