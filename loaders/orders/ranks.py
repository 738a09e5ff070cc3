"""Which data-parallel rank this process is, and its share of a global batch."""

import os

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardmill.base.arrays import Array
from shardmill.base.errors import UsageError, require
from shardmill.loaders.arguments import whole_number_or_none

Group = dist.ProcessGroup | DeviceMesh


def _from_the_environment(name: str) -> int | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    require(text.isdecimal(), f"The environment variable {name} is {text!r}, which is no whole number.")
    return int(text)


def _launched_as() -> tuple[int | None, int]:
    """This process's rank and world size: those of the process group or, before there is one, of the launcher."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return _from_the_environment("RANK"), _from_the_environment("WORLD_SIZE") or 1


def is_the_first_process() -> bool:
    """Whether this process is the one that speaks for the run, so that a warning is not printed by every rank."""
    return not _launched_as()[0]


def _members_of(group: Group) -> list[int]:
    """The global ranks of a data-parallel group, in the order of their ranks within it."""
    if isinstance(group, DeviceMesh):
        require(
            group.ndim == 1,
            f"group is a mesh with the dimensions {group.mesh_dim_names or group.shape}. Give its data-parallel one, "
            'as in mesh["dp"]. Join several first, as in mesh["dp_replicate", "dp_shard"]._flatten().',
        )
        require(group.get_coordinate(), "This process is not in the mesh that it gives as group.")
        return list(group.mesh.tolist())
    require(
        isinstance(group, dist.ProcessGroup),
        f"group is the process group or the DeviceMesh of the data-parallel ranks, this one among them, not {group!r}.",
    )
    return dist.get_process_group_ranks(group)


class Rank:
    """This process's data-parallel rank and world size.

    They are those of `group`, or as given, or else from the default process group, or `RANK` and `WORLD_SIZE`.
    """

    def __init__(self, rank: int | None, world_size: int | None, group: Group | None = None) -> None:
        on_a_machine = _from_the_environment("LOCAL_WORLD_SIZE") or 1
        self.shares_its_replica = False  # whether other processes are known to take the same samples
        if group is not None:
            require(rank is None and world_size is None, "Give either group, or rank and world_size.")
            members, own = _members_of(group), dist.get_rank()
            rank, world_size = members.index(own), len(members)
            on_a_machine = sum(member // on_a_machine == own // on_a_machine for member in members)
            self.shares_its_replica = world_size < dist.get_world_size()
        self._given = whole_number_or_none("rank", rank, least=0), whole_number_or_none("world_size", world_size)
        self.rank, self.world_size = self._resolve()
        require(self.rank < self.world_size, f"Rank {self.rank} is outside a world of {self.world_size}.")
        self.machine_share = min(on_a_machine / self.world_size, 1)  # of a global batch, that this machine reads

    @property
    def is_first(self) -> bool:
        """Whether this rank speaks for the run. Without a launcher, only the given rank tells."""
        return is_the_first_process() and (_launched_as()[1] > 1 or not self.rank)

    def share(self, batch: Array) -> Array:
        """This rank's part of a global batch. The first ranks take one more where it does not divide evenly."""
        each, extra = divmod(len(batch), self.world_size)
        start = self.rank * each + min(self.rank, extra)
        size = each + 1 if self.rank < extra else each
        return batch[start : start + size]

    def require_unchanged(self) -> None:
        """Raise if a process group has since given another rank, as under `mp.spawn`, which sets no variables."""
        rank, world_size = self._resolve()
        if world_size > 1 and (rank, world_size) != (self.rank, self.world_size):
            raise UsageError(
                f"This loader was made for rank {self.rank} of {self.world_size}, and the process has since become "
                f"rank {rank} of {world_size}. Make it after init_process_group, or give it rank and world_size."
            )

    def _resolve(self) -> tuple[int, int]:
        rank, world_size = self._given
        if world_size == 1 or (rank is not None and world_size is not None):
            return rank or 0, world_size
        launched_rank, launched_size = _launched_as()
        if world_size not in (None, launched_size):
            raise UsageError(f"Give the rank too: world_size is {world_size}, and the run's is {launched_size}.")
        rank = launched_rank if rank is None else rank
        require(
            rank is not None or launched_size == 1,
            f"WORLD_SIZE is {launched_size}, and RANK is not set. Make the loader after init_process_group, or give "
            "it the rank.",
        )
        return rank or 0, launched_size
