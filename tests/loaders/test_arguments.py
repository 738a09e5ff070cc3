"""Counts that are written as floats, and values that are no counts."""

import json

import numpy as np
import pytest

from shardmill import UsageError
from shardmill.loaders import (
    LengthBuckets,
    Mixture,
    Packed,
    RandomWindows,
    ResumableLoader,
    ResumableSampler,
    TokenDocuments,
    TokenWindows,
)

# Each makes a loader from the path of a dataset, and a value for one argument.
LOADERS = {
    "count": lambda path, value: ResumableLoader(RandomWindows(path, 4, count=value), 2),
    "count of a mixture": lambda path, value: ResumableLoader(Mixture([range(9)], [1], count=value), 2),
    "sequence_length": lambda path, value: ResumableLoader(TokenWindows(path, value), 2),
    "stride": lambda path, value: ResumableLoader(TokenWindows(path, 4, stride=value), 2),
    "capacity": lambda path, value: ResumableLoader(Packed(TokenDocuments(path), value), 2),
    "global_batch_size": lambda path, value: ResumableLoader(range(99), value),
    "world_size": lambda path, value: ResumableLoader(range(99), 16, rank=0, world_size=value),
    "block_size": lambda path, value: ResumableLoader(range(99), 4, block_size=value),
    "block_window": lambda path, value: ResumableLoader(range(99), 4, block_size=2, block_window=value),
    "batch_size": lambda path, value: ResumableLoader(range(99), LengthBuckets(range(99), batch_size=value)),
    "max_tokens": lambda path, value: ResumableLoader(range(8), LengthBuckets(range(8), max_tokens=value)),
}


@pytest.mark.parametrize("argument", LOADERS)
def test_a_whole_float_is_the_same_as_its_int(tokens, argument):
    as_int, as_float = (LOADERS[argument](tokens, value) for value in (8, 8e0))
    assert repr(next(iter(as_float))) == repr(next(iter(as_int)))
    assert json.dumps(as_float.state_dict()) == json.dumps(as_int.state_dict())


@pytest.mark.parametrize("value", [8.5, "8", -8, np.inf, True])
@pytest.mark.parametrize("argument", LOADERS)
def test_what_is_no_count_is_refused_by_the_arguments_name(tokens, argument, value):
    with pytest.raises(UsageError, match=f"{argument.split()[0]} must be a positive whole number, not {value!r}"):
        LOADERS[argument](tokens, value)


def test_a_sampler_takes_whole_floats():
    as_int, as_float = (ResumableSampler(range(99), size) for size in (8, 8.0))
    as_int.resume_at(3)
    as_float.resume_at(3.0)
    assert list(as_float) == list(as_int)


def test_lengths_with_fractions_stay_within_max_tokens():
    buckets = LengthBuckets([1.9] * 600, max_tokens=60, multiple_of=1)
    assert {len(batch) for batch in ResumableLoader(range(600), buckets)} == {30}


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([1, np.nan], "example 1 is nan"),
        ([1, -2], "example 1 is -2"),
        (np.ma.masked_array([1, 0], [False, True]), "example 1 is null"),
        (["1", "2"], "one number for each example"),
    ],
)
def test_what_is_no_length_is_refused(lengths, message):
    with pytest.raises(UsageError, match=message):
        LengthBuckets(lengths, batch_size=1)
