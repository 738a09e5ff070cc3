"""Micro-batches for a trainer that shifts no labels, and counts its own steps and accumulation, as torchtitan does.

Such a trainer does not say how many micro-batches make a step. A step gets the same samples on any number of ranks all
the same, because the data is one `Schedule`: a step takes the next so many of its samples, and no end of an epoch drops
any.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.base.arrays import Array
from shardmill.base.errors import require
from shardmill.formats.dataset import Dataset
from shardmill.loaders import Packed, ResumableLoader, Schedule, SftExamples, TokenDocuments, TokenWindows

_ENDLESS = 1 << 60  # tokens
_ONLY_SOURCE = "data"


class ShiftedSequence(NamedTuple):
    """One sample, in which `labels[i]` is the token after `inputs[i]`, or -100. Positions restart by document."""

    inputs: Array
    labels: Array
    positions: Array


@dataclass(kw_only=True)
class DataSettings:
    """Which data to train on, as plain values that a configuration can hold. docs/trainers.md describes each."""

    path: str | Mapping[str, str]
    split: str | Mapping[str, str] = "train"
    stages: Sequence[Any] | None = None
    samples: str = "windows"
    seed: int = 0
    max_epochs: float | None = None
    repeat: bool = True
    block_size: int | None = None
    block_window: int | None = None
    num_workers: int = 0


class ShiftedMicroBatches:
    """Iterating gives one rank's micro-batches, each a list of samples with up to `length` tokens of input."""

    def __init__(self, settings: DataSettings, length: int, tokens: int, rank: int, world_size: int) -> None:
        """`tokens` is the size of a micro-batch."""
        require(
            tokens % length == 0, f"A micro-batch of {tokens:,} tokens is no multiple of the context of {length:,}."
        )
        self.schedule = _schedule_of(settings, length)
        self.loader = ResumableLoader(
            self.schedule,
            tokens // length * world_size,
            rank=rank,
            world_size=world_size,
            num_workers=settings.num_workers,
            block_size=settings.block_size,
            block_window=settings.block_window,
            evaluate=not (settings.repeat or settings.stages) and world_size == 1,  # which keeps a last partial batch
            collate_fn=_shifted,
        )

    def __iter__(self) -> Iterator[list[ShiftedSequence]]:
        return iter(self.loader)


def _schedule_of(settings: DataSettings, length: int) -> Schedule:
    paths = settings.path if isinstance(settings.path, Mapping) else {_ONLY_SOURCE: settings.path}
    splits = settings.split if isinstance(settings.split, Mapping) else dict.fromkeys(paths, settings.split)
    require(splits.keys() <= paths.keys(), f"split names sources that path lacks: {sorted(splits.keys() - paths)}.")
    require(settings.stages or len(paths) == 1, 'Several sources need stages, as in [[1e9, {"web": 9, "code": 1}]].')
    require(settings.stages or settings.max_epochs is None, "max_epochs needs stages, which say how long the run is.")
    sources = {name: _open(path, splits.get(name, "train"), settings.samples, length) for name, path in paths.items()}
    stages = settings.stages or [(_ENDLESS if settings.repeat else "once", dict.fromkeys(paths, 1))]
    schedule = Schedule(sources, stages, settings.seed, settings.max_epochs, unit="tokens")
    require(not schedule.sets_batch_sizes, "This trainer sets the size of each step itself, so stages cannot.")
    return schedule


def _open(path: str, split: str, samples: str, length: int) -> Any:
    require(samples in ("windows", "plain windows", "packs"), 'samples is "windows", "plain windows" or "packs".')
    if Dataset.open(path, "tokens", "sft").manifest.kind == "sft":
        return Packed(SftExamples(path, split), length + 1)
    if samples == "packs":
        return Packed(TokenDocuments(path, split), length + 1)
    return TokenWindows(path, length, split, documents=samples == "windows")


def _shifted(items: list[Any]) -> list[ShiftedSequence]:
    sequences = []
    for item in items:
        if isinstance(item, Mapping):
            ids, labels, positions = (item[name].numpy() for name in ("input_ids", "labels", "position_ids"))
        else:
            ids, labels, positions = item.numpy(), item.numpy(), np.arange(len(item))
        sequences.append(ShiftedSequence(ids[:-1], labels[1:], positions[:-1]))
    return sequences
