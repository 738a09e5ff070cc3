"""Fine-tuning examples."""

from functools import cached_property

import numpy as np
import torch

from shardmill.base.arrays import Array
from shardmill.formats.dataset.manifest import Vocabulary
from shardmill.formats.rows.tokens import IGNORED, check_ids
from shardmill.formats.table.column import Ragged
from shardmill.loaders.datasets.base import RowDataset, open_dataset
from shardmill.loaders.datasets.collators import Example
from shardmill.storage.cached import Span
from shardmill.storage.location import Location


class SftExamples(RowDataset[Example]):
    """The fine-tuning examples that `shardmill sft` has made. `split` may name a selection.

    `[i]` is a dict of `input_ids` and `labels`, unshifted, with -100 where the loss is masked. A batch is padded by
    `PadCollator`. To save padding, use `LengthBuckets` or `Packed`.
    """

    vocabulary: Vocabulary
    is_packed = False

    def __init__(self, path: Location, split: str = "train") -> None:
        super().__init__("SftExamples", open_dataset(path, "sft"), split)
        self.pad_id = self.vocabulary.pad_id

    @cached_property
    def lengths(self) -> Array:
        """The number of tokens in each example."""
        return self._ids.lengths()[: self.size]

    @cached_property
    def _ids(self) -> Ragged:
        return self._split.ragged("ids")

    @cached_property
    def _mask(self) -> Ragged:
        return self._split.ragged("mask")

    def count_trained(self, indices: Array, epoch: int) -> int:
        return int(self._split.column("trained").take(indices).sum())

    def spans(self, indices: Array, epoch: int) -> list[Span]:
        return self._ids.spans(indices) + self._mask.spans(indices) + self._split.column("trained").spans_at(indices)

    def _item(self, index: int, epoch: int) -> Example:
        ids = check_ids(self._ids[index], self.vocabulary.id_limit, self._split.url).astype(np.int64)
        labels = np.where(self._mask[index], ids, IGNORED)
        example = Example(input_ids=torch.from_numpy(ids), labels=torch.from_numpy(labels))
        example.pad_id = self.pad_id
        return example
