"""`ResumableSampler`. Its oracle is a `ResumableLoader` with the same arguments."""

from itertools import islice

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from shardmill import UsageError
from shardmill.loaders import (
    LengthBuckets,
    Packed,
    RandomWindows,
    ResumableLoader,
    ResumableSampler,
    Schedule,
    TokenWindows,
)
from tests.loaders.test_loader import endless


class Dated:
    """A dataset that is not ours, whose items tell the epoch."""

    epoch, lengths = 0, [1] * 8

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([100 * self.epoch + index])

    def set_epoch(self, epoch):
        self.epoch = epoch


class DatedWindows(TokenWindows):
    def __getitem__(self, index):
        return super().__getitem__(index) + 1000 * self.epoch


def batches_of(dataset, sampler, steps, **options):
    loader = DataLoader(dataset, sampler.batch_size, sampler=sampler, collate_fn=repr, **options)
    return list(islice(endless(loader), steps))


def batches_of_a_loader(dataset, steps):
    return list(islice(endless(ResumableLoader(dataset, 4, collate_fn=repr)), steps))


def test_the_sampler_gives_the_loaders_order(tokens):
    dataset = RandomWindows(tokens, 4, 22)
    loader = ResumableLoader(dataset, 5, rank=1, world_size=2)
    wanted = [inputs.tolist() for inputs, _ in islice(endless(loader), 12)]
    sampler = ResumableSampler(dataset, 5, rank=1, world_size=2)
    plain_loader, seen = (
        DataLoader(dataset, sampler.batch_size, sampler=sampler, num_workers=1, persistent_workers=True),
        [],
    )
    sampler.resume_at(5)
    for epoch in range(sampler.epoch, 3):
        sampler.set_epoch(epoch)
        seen += [inputs.tolist() for inputs, _ in plain_loader]
    assert seen == wanted[5:]


def test_a_sampler_goes_on_to_the_next_epoch_unless_it_is_given_one():
    sampler = ResumableSampler(range(20), 4)
    sampler.resume_at(3)
    wanted = torch.cat(list(islice(endless(ResumableLoader(range(20), 4)), 10))).tolist()
    assert [*sampler, *sampler] == wanted[12:]
    sampler.set_epoch(1)
    assert list(sampler) == wanted[20:]


def test_a_resumed_sampler_does_not_replay_an_epoch_that_is_done():
    sampler = ResumableSampler(range(20), 4)
    sampler.resume_at(12)
    sampler.set_epoch(0)
    with pytest.raises(UsageError, match="resumed in epoch 2, and has since been set to epoch 0"):
        list(sampler)


@pytest.mark.parametrize("shuffle", [None, True, False])
def test_shuffle_means_what_it_does_to_the_loader(shuffle):
    wanted = torch.cat(list(ResumableLoader(range(20), 4, shuffle=shuffle))).tolist()
    assert list(ResumableSampler(range(20), 4, shuffle=shuffle)) == wanted


@pytest.mark.parametrize(
    "arguments",
    [
        {"rank": 0, "world_size": 8},
        {"rank": 2, "world_size": 2},
        {"world_size": 2},
        {"global_batch_size": 99},
        {"global_batch_size": 2.5},
        {"block_window": 2},
    ],
)
def test_bad_arguments_get_the_loaders_error(arguments):
    messages = []
    for kind in (ResumableLoader, ResumableSampler):
        with pytest.raises(UsageError) as refusal:
            kind(range(20), **{"global_batch_size": 4} | arguments)
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


def test_buckets_need_a_loader():
    with pytest.raises(UsageError, match="Buckets need a ResumableLoader"):
        ResumableSampler(range(20), LengthBuckets(range(20), 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda tokens: Dated(),
        lambda tokens: ConcatDataset([Dated()]),
        lambda tokens: Packed(Dated(), 1),
        lambda tokens: Subset(DatedWindows(tokens, 4), range(8)),
    ],
    ids=["another's dataset", "in a wrapper", "in packs", "a subclass of ours"],
)
def test_every_dataset_that_the_loader_tells_the_epoch_is_told(tokens, make):
    dataset = make(tokens)
    assert batches_of(dataset, ResumableSampler(dataset, 4), 6) == batches_of_a_loader(make(tokens), 6)


def test_a_subclass_learns_the_epoch_in_persistent_workers(tokens):
    dataset = Subset(DatedWindows(tokens, 4), range(8))
    seen = batches_of(dataset, ResumableSampler(dataset, 4), 6, num_workers=1, persistent_workers=True)
    assert seen == batches_of_a_loader(dataset, 6)


def test_another_samplers_epoch_does_not_reach_the_batches(tokens):
    dataset, seen = RandomWindows(tokens, 4, 12), []
    other, sampler = ResumableSampler(dataset, 4), ResumableSampler(dataset, 4)
    other.set_epoch(7)
    for batch in DataLoader(dataset, 4, sampler=sampler, collate_fn=repr):
        seen.append(batch)
        list(other)
    assert seen == batches_of_a_loader(dataset, 3)


def test_a_schedule_resumed_at_its_end_has_nothing_left_and_no_second_epoch():
    schedule = Schedule({"a": range(9)}, [(9, {"a": 1})])
    loader, sampler = ResumableLoader(schedule, 4), ResumableSampler(schedule, 4)
    loader.skip(2)
    sampler.resume_at(2)
    for finished in (loader, sampler):
        assert list(finished) == []
        with pytest.raises(UsageError, match="no second epoch"):
            list(finished)
    with pytest.raises(UsageError, match="ends at step 2, before 3"):
        sampler.resume_at(3)
