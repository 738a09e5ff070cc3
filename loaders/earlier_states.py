"""Datasets as earlier releases built them, so that a run which began there goes on with the same batches."""

import copy
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from shardmill.loaders.images.tar_images import TarImages
from shardmill.loaders.mixing.base import Blend
from shardmill.loaders.mixing.mixture import Mixture
from shardmill.loaders.mixing.schedule import Schedule
from shardmill.loaders.packing.packed import Packed


def packed_as_a_whole(dataset: Any) -> Any:
    """The dataset itself, unless it has packs that are made in stretches."""
    if type(dataset) is Packed and dataset.is_in_stretches:
        return Packed(dataset.dataset, dataset.capacity, in_stretches=False)
    if type(dataset) is Subset and (inner := packed_as_a_whole(dataset.dataset)) is not dataset.dataset:
        return Subset(inner, dataset.indices)
    if type(dataset) in (Mixture, ConcatDataset):
        parts = list(map(packed_as_a_whole, dataset.datasets))
        if any(new is not old for new, old in zip(parts, dataset.datasets, strict=True)):
            if type(dataset) is Mixture:
                allowed = {"allow_mixed_formats": True, "allow_shuffle": dataset.allow_shuffle}  # it has been checked
                return Mixture(parts, dataset.weights, dataset.size, dataset.seed, **allowed)
            return ConcatDataset(parts)
    return dataset


def images_as_released(dataset: Any) -> Any:
    """The dataset itself, unless it has images that are set upright or put on white only by today's defaults."""
    if isinstance(dataset, TarImages):
        return dataset.with_earlier_defaults()
    if isinstance(dataset, Subset) and (inner := images_as_released(dataset.dataset)) is not dataset.dataset:
        subset = copy.copy(dataset)
        subset.dataset = inner
        return subset
    if isinstance(dataset, ConcatDataset | Blend):
        parts = list(map(images_as_released, dataset.datasets))
        if any(new is not old for new, old in zip(parts, dataset.datasets, strict=True)):
            other = copy.copy(dataset)
            other.datasets = parts
            if isinstance(other, Schedule):
                other.sources = {name: images_as_released(source) for name, source in other.sources.items()}
            return other
    return dataset
