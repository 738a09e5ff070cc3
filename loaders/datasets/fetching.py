"""Fetching and collating one step's samples, with a random seed for each sample if that is asked for."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardmill.base.arrays import Array
from shardmill.base.permutation import derive_keys
from shardmill.loaders.datasets.base import MapDataset
from shardmill.loaders.datasets.composite import count_trained_in, items_of


@dataclass
class BatchFetcher(torch.utils.data.Dataset[Any]):
    """What a loader gives its DataLoader as the dataset: `[epoch, indices]` is a collated batch."""

    dataset: MapDataset[Any]
    collate_fn: Callable[[list[Any]], Any] | None
    seed: int | None  # with one, a sample's augmentation is the same in any run

    def __getitem__(self, step: tuple[int, Array]) -> Any:
        epoch, indices = step
        if self.seed is None and self.collate_fn is None and not self.dataset.has_own_getitem:
            return self.dataset.fetch_batch(indices, epoch)
        collate = self.collate_fn or self.dataset.collate
        if self.seed is None:
            return collate(items_of(self.dataset, indices, epoch))
        items = []
        with preserving_random_state():  # without workers, a transform runs in the trainer's own process
            for index in indices.tolist():
                _seed_generators(self.seed, epoch, index)
                items += items_of(self.dataset, np.array([index]), epoch)
            _seed_generators(self.seed, epoch, "batch from", int(indices[0]))
            return collate(items)

    def count_trained(self, indices: Array, epoch: int) -> int:
        """How many tokens of these samples the loss covers. The user's code draws what it does for the batch."""
        if self.seed is None or not self.dataset.runs_user_code:
            return count_trained_in(self.dataset, indices, epoch)
        count = 0
        with preserving_random_state():
            for index in indices.tolist():
                _seed_generators(self.seed, epoch, index)
                count += count_trained_in(self.dataset, np.array([index]), epoch)
        return count


@contextlib.contextmanager
def preserving_random_state() -> Iterator[None]:
    """Restore the global generators of `random`, NumPy and torch's CPU afterwards."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _seed_generators(*labels: int | str) -> None:
    """Give each global generator a seed of its own, since all three are Mersenne Twisters and would draw alike."""
    python_seed, numpy_seed, torch_seed = derive_keys(3, "samples", *labels).tolist()
    random.seed(python_seed)
    np.random.seed(divmod(numpy_seed, 2**32))
    torch.default_generator.manual_seed(torch_seed)  # torch.manual_seed would reseed the GPUs too
