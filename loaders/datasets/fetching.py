"""Lending the global random streams to one sample at a time, so that its augmentation is the same in any run."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch

from shardmill.base.permutation import derive_keys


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
