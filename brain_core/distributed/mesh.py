"""How a run's ranks divide the work: who shares a batch, who holds a shard, and over whom to reduce."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from brain_core.distributed.collectives import broadcast
from brain_core.distributed.group import TIMEOUT, set_timeout, world_size
from brain_core.distributed.shards import is_sharded
from brain_core.host import sent
from brain_core.rng import capture_rng, derive_seed, restore_rng, seed_everything
from brain_core.stage import Stage
from brain_core.torch_private import keep_seeds_from_dtensor, timeout_of


@dataclasses.dataclass(frozen=True, slots=True)
class Mesh:
    """This process's place among the ranks of a run. With one process, nothing here communicates.

    Attributes:
        ranks: The number of processes.
        data_ranks: The number of different batches in one step. Neighbours share one under tensor parallelism.
        shards_evaluation: Whether each validation and test example goes to one rank only.
        evaluates_together: Whether a forward pass in evaluation needs every rank.
    """

    device: torch.device
    rank: int
    ranks: int
    data_ranks: int
    shards_evaluation: bool
    evaluates_together: bool

    # Who shares a batch

    @property
    def data_rank(self) -> int:
        """Which of a step's batches this process gets."""
        return self.rank // self.ranks_per_batch

    @property
    def ranks_per_batch(self) -> int:
        """How many neighbouring ranks get the same batch."""
        return self.ranks // self.data_ranks

    def shard(self, stage: Stage) -> tuple[int, int] | None:
        """This rank's part of the stage's data and the number of parts, or ``None`` if it picks its own data."""
        dealt = world_size() > 1 and (stage == Stage.TRAIN or self.shards_evaluation)
        return (self.data_rank, self.data_ranks) if dealt else None

    def splits(self, stage: Stage) -> bool:
        """Whether the ranks are to see different examples in the stage."""
        return self.data_ranks > 1 and (stage == Stage.TRAIN or self.shards_evaluation)

    def needs_every_rank(self, stage: Stage) -> bool:
        """Whether each of the stage's batches communicates, so that all ranks must have equally many."""
        return self.ranks > 1 and (stage is Stage.TRAIN or self.evaluates_together)

    def counted_once(self, total: float) -> float:
        """Correct a sum over the ranks for the batches that several of them share."""
        return total * self.data_ranks / self.ranks

    def reseed(self) -> None:
        """Make dropout and augmentation differ between ranks that see different data, and agree otherwise."""
        self.share_rng()
        if self.ranks > 1 and self.data_rank:
            seed_everything(derive_seed(int(torch.randint(2**31, ())), self.data_rank))

    def share_rng(self) -> None:
        """Give every rank the random state of rank 0."""
        if self.ranks > 1:
            restore_rng(broadcast(capture_rng(self.device)), self.device)

    # Who holds a shard

    def device_mesh(self) -> Any:
        """A ``DeviceMesh`` of all ranks in a row. Snapshots on disk know it as having no names."""
        return self._new_device_mesh((self.ranks,), None)

    def device_meshes(self, shards: int | None = None) -> tuple[Any, Any]:
        """The ``DeviceMesh`` of the ranks with other batches, in groups of ``shards``, and that of those with the same.

        Ranks are numbered by replica, then by shard, then by slice of a layer: neighbours have the most traffic.
        """
        shards = shards or self.data_ranks
        sizes = {"replicas": self.data_ranks // shards, "shards": shards, "slices": self.ranks_per_batch}
        if sizes["replicas"] == sizes["slices"] == 1:
            return self.device_mesh(), None
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shards"}
        mesh = self._new_device_mesh(tuple(sizes.values()), tuple(sizes))
        return (mesh[tuple(sizes)[:-1]], mesh["slices"]) if "slices" in sizes else (mesh, None)

    def _new_device_mesh(self, shape: tuple[int, ...], names: tuple[str, ...] | None) -> Any:
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        # torch gives a subgroup its backend's default timeout, which is ten minutes on NCCL.
        for group in mesh.get_all_groups():
            set_timeout(group, timeout_of(dist.group.WORLD, self.device) or TIMEOUT)
        keep_seeds_from_dtensor(mesh)
        return mesh

    def share_of(self, tensor: Any) -> float:
        """One over the number of ranks that hold this rank's part of a DTensor."""
        copies = float(self.ranks)
        for dimension, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                copies /= tensor.device_mesh.size(dimension)
        return 1 / copies

    # Over whom to reduce

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replace the tensor by its sum over the ranks."""
        dist.all_reduce(tensor)
        return tensor

    def concatenate(self, *tensors: Tensor) -> list[Tensor]:
        """Each tensor's rows from all ranks, in rank order. The ranks may have unequal numbers of rows."""
        counts = self.largest(*(len(tensors[0]) if each == self.rank else 0 for each in range(self.ranks)))
        results = []
        for tensor in tensors:
            padded = tensor.new_zeros((max(*counts, 1), *tensor.shape[1:]), device=self.device)
            padded[: len(tensor)] = tensor
            parts = [torch.empty_like(padded) for _ in counts]
            dist.all_gather(parts, padded)
            whole = torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
            results.append(whole.to(tensor.device))
        return results

    def largest(self, *numbers: int, ceiling: int | None = None) -> list[int]:
        """The maximum of each number over the ranks.

        A rank whose numbers are all at the ``ceiling`` knows the result, and so does not wait for its device.
        """
        if world_size() == 1:
            return list(numbers)
        carrier = sent(torch.tensor(numbers, dtype=torch.int64), self.device)
        dist.all_reduce(carrier, dist.ReduceOp.MAX)
        return list(numbers) if set(numbers) == {ceiling} else carrier.tolist()

    def align_(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values that rank 0 has in each tensor that has some, and is not sharded."""
        for tensor in tensors if world_size() > 1 else ():
            if not (is_sharded(tensor) or tensor.is_meta or nn.parameter.is_lazy(tensor)):
                carrier = tensor.detach().to(self.device).contiguous()
                dist.broadcast(carrier, 0)
                if carrier.data_ptr() != tensor.data_ptr():
                    tensor.data.copy_(carrier)
