"""How a loader finds its rank."""

import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from shardmill import UsageError
from shardmill.loaders import ResumableLoader, ResumableSampler

WHOLE_BATCH = next(iter(ResumableLoader(range(64), 16, rank=0, world_size=1))).tolist()


@pytest.fixture
def launch(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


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


def test_the_process_group_comes_before_the_launchers_variables(launch, as_rank):
    launch(RANK=3, WORLD_SIZE=8)
    as_rank(1, 2)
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
def test_a_loader_that_could_not_know_its_rank_refuses_to_run_in_a_group(as_rank, kind):
    early, told = kind(range(64), 16), kind(range(64), 16, rank=0, world_size=1)
    as_rank(1, 2)
    with pytest.raises(UsageError, match="made for rank 0 of 1, and the process has since become rank 1 of 2"):
        next(iter(early))
    assert len(list(told)) == len(told)


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


@pytest.mark.parametrize("rank", range(8))
def test_ranks_of_one_replica_get_the_same_samples(as_rank, rank):
    as_rank(rank, 8)
    mesh, share = mesh_of(pp=2, dp=2, tp=2), WHOLE_BATCH[8:] if rank // 2 % 2 else WHOLE_BATCH[:8]
    for group in (mesh["dp"], mesh["dp"].get_group()):
        assert next(iter(ResumableLoader(range(64), 16, group=group))).tolist() == share
        assert list(ResumableSampler(range(64), 16, group=group))[:8] == share


def test_ranks_of_one_replica_get_the_same_random_transform(as_rank):
    class Noisy(list):
        def __getitem__(self, index):
            return random.random() + torch.rand(()).item()

    batches = []
    for rank in range(4):
        as_rank(rank, 4)
        batches.append(next(iter(ResumableLoader(Noisy(range(64)), 16, group=mesh_of(dp=2, tp=2)["dp"]))).tolist())
    assert batches[0] == batches[1] != batches[2] == batches[3]


def test_a_group_that_does_not_say_the_rank_is_refused(as_rank):
    as_rank(3, 4)
    mesh = mesh_of(dp=2, tp=2)
    for arguments, message in (
        ({"group": mesh}, r"dimensions \('dp', 'tp'\). Give its data-parallel one"),
        ({"group": dist.new_group([0, 1])}, "this one among them"),
        ({"group": "dp"}, "not 'dp'"),
        ({"group": mesh["dp"], "rank": 1}, "either group, or rank"),
    ):
        with pytest.raises(UsageError, match=message):
            ResumableLoader(range(64), 16, **arguments)
