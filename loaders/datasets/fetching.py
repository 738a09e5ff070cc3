"""Lending the global random streams to one sample at a time, so that its augmentation is the same in any run."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardmill.base.arrays import Array
from shardmill.base.permutation import derive_keys
from shardmill.loaders.datasets.base import batch_of, collated, items_of


@contextlib.contextmanager
def borrowed_streams() -> Iterator[None]:
    """Without workers, a transform runs in the trainer's own process."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def seed_streams(*labels: int | str) -> None:
    """Each gets a seed of its own, since all three are Mersenne Twisters and would else draw alike."""
    python_seed, numpy_seed, torch_seed = derive_keys(3, "samples", *labels).tolist()
    random.seed(python_seed)
    np.random.seed(divmod(numpy_seed, 2**32))
    torch.default_generator.manual_seed(torch_seed)  # torch.manual_seed would reseed the GPUs too


@dataclass
class _Fetcher(torch.utils.data.Dataset[Any]):
    dataset: Any
    collate_fn: Callable[[list[Any]], Any] | None
    sample_seed: int | None

    def __getitem__(self, step: tuple[int, Array]) -> Any:
        epoch, indices = step
        if self.sample_seed is not None:
            return self._seeded_batch(indices, self.sample_seed, epoch)
        if self.collate_fn is None:
            return batch_of(self.dataset, indices, epoch)
        return self.collate_fn(items_of(self.dataset, indices, epoch))

    def _seeded_batch(self, indices: Array, seed: int, epoch: int) -> Any:
        items = []
        with borrowed_streams():
            for index in indices.tolist():
                seed_streams(seed, epoch, index)
                items += items_of(self.dataset, np.array([index]), epoch)
            seed_streams(seed, epoch, "batch from", int(indices[0]))
            return self.collate_fn(items) if self.collate_fn else collated(self.dataset, items)
