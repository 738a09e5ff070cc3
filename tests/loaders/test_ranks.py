"""How a loader finds its rank."""

import pytest
import torch

from shardmill import UsageError
from shardmill.loaders import ResumableLoader, ResumableSampler

WHOLE_BATCH = next(iter(ResumableLoader(range(64), 16, rank=0, world_size=1))).tolist()


@pytest.fixture
def launch(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def join_a_group():
    """PyTorch's own stand-in for a process group, which needs no other process."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    yield lambda rank, size: torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    torch.distributed.destroy_process_group()


def test_a_loader_made_before_the_process_group_has_the_launchers_rank(launch):
    launch(RANK=3, WORLD_SIZE=8)
    assert next(iter(ResumableLoader(range(64), 16))).tolist() == WHOLE_BATCH[6:8]
    assert list(ResumableSampler(range(64), 16))[:2] == WHOLE_BATCH[6:8]


@pytest.mark.parametrize(
    ("given", "share"),
    [({"world_size": 1}, slice(16)), ({"rank": 1, "world_size": 2}, slice(8, 16)), ({"rank": 0}, slice(2))],
)
def test_arguments_come_before_the_launchers_variables(launch, given, share):
    launch(RANK=3, WORLD_SIZE=8)
    assert next(iter(ResumableLoader(range(64), 16, **given))).tolist() == WHOLE_BATCH[share]


def test_the_process_group_comes_before_the_launchers_variables(launch, join_a_group):
    launch(RANK=3, WORLD_SIZE=8)
    join_a_group(1, 2)
    assert next(iter(ResumableLoader(range(64), 16))).tolist() == WHOLE_BATCH[8:]


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        ({"WORLD_SIZE": 8}, {}, "WORLD_SIZE is 8, and RANK is not set"),
        ({"WORLD_SIZE": 8, "RANK": "first"}, {}, "RANK is 'first'"),
        ({"WORLD_SIZE": 8, "RANK": 1}, {"world_size": 4}, "Give the rank too"),
        ({}, {"world_size": 4}, "Give the rank too"),
    ],
)
def test_a_rank_is_never_guessed(launch, variables, given, message):
    launch(**variables)
    with pytest.raises(UsageError, match=message):
        ResumableLoader(range(64), 16, **given)


@pytest.mark.parametrize("kind", [ResumableLoader, ResumableSampler])
def test_a_loader_that_could_not_know_its_rank_refuses_to_run_in_a_group(join_a_group, kind):
    early, told = kind(range(64), 16), kind(range(64), 16, rank=0, world_size=1)
    join_a_group(1, 2)
    with pytest.raises(UsageError, match="made for rank 0 of 1, and the process has since become rank 1 of 2"):
        next(iter(early))
    assert len(list(told)) == len(told)
