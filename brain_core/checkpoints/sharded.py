"""State that holds DTensors. They go through ``torch.distributed.checkpoint`` (DCP), and nothing else does.

The rest of the state is an ordinary file beside the shards, with a meta tensor in each DTensor's place. DCP
thus never gets a value that it would pickle. It is slow to import, so that waits until it is needed.
"""

from __future__ import annotations

import contextlib
import enum
import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.folders import move_file
from brain_core.distributed.group import world_size
from brain_core.distributed.shards import is_sharded, local_part, summed
from brain_core.torch_private import INDEX_RECORDS
from brain_core.trees import Address, replaced, spell, tensors

SKELETON = "skeleton.pt"


def split(name: str, state: Any) -> tuple[Any, dict[str, torch.Tensor]]:
    """Separate a state into its skeleton and its DTensors."""
    found = {address: tensor for address, tensor in tensors(state) if is_sharded(tensor)}
    shards = {spell(address): tensor for address, tensor in found.items()}
    if found and world_size() != torch.distributed.get_world_size():
        raise CheckpointError(
            f"{name!r} is sharded over the ranks, so all of them must save it. Move the call out of run_on_main."
        )
    if len(shards) < len(found):
        raise CheckpointError(f"Two sharded tensors of {name!r} have keys that read the same. Rename one.")
    blanks = {at: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for at, tensor in found.items()}
    return replaced(state, blanks), shards


def layouts_and_values(shards: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Each DTensor without its memory, and this rank's values as a plain tensor. All ranks must call it."""
    shards = {key: summed(tensor).detach() for key, tensor in shards.items()}
    layouts = {key: torch.empty_like(tensor, device="meta") for key, tensor in shards.items()}
    return layouts, {key: local_part(tensor) for key, tensor in shards.items()}


def write_shards(layouts: dict[str, Any], values: Mapping[str, torch.Tensor], folder: Path, group: Any) -> None:
    """Write each rank's shards. All ranks of the group must call it."""
    import torch.distributed.checkpoint as dcp

    class Files(dcp.filesystem.FileSystem):
        def rename(self, path: Any, new_path: Any) -> None:  # DCP does that to its index.
            move_file(path, new_path)

    class Planner(dcp.default_planner.DefaultSavePlanner):
        def lookup_object(self, index: Any) -> torch.Tensor:
            return values[index.fqn]

    writer = dcp.filesystem.FileSystemWriter(folder)
    writer.fs = Files()
    if all(tensor.is_cpu for tensor in values.values()):
        writer.per_thread_copy_ahead = 0  # It would take a stream, and in a new thread on the first device.
    with _ordinary_errors():
        dcp.state_dict_saver.save(layouts, storage_writer=writer, planner=Planner(), process_group=group)


class ShardReader:
    """Reads the DTensors of one saved recoverable, in any layout and without communication."""

    def __init__(self, folder: Path) -> None:
        from torch.distributed.checkpoint.filesystem import FileSystemReader
        from torch.distributed.checkpoint.metadata import TensorStorageMetadata

        with (folder / ".metadata").open("rb") as file:
            index = _IndexUnpickler(file).load()
        # DCP would unpickle any item that is not a tensor.
        if not all(isinstance(item, TensorStorageMetadata) for item in index.state_dict_metadata.values()):
            raise CheckpointError(f"{folder} holds pickled objects among its shards")

        class Reader(FileSystemReader):
            def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
                return index

        self._reader = Reader(folder)
        self._keys = set(index.state_dict_metadata)

    def fill(self, skeleton: Any, templates: Mapping[Address, torch.Tensor]) -> Any:
        """Complete a skeleton. A tensor is laid out like its template if that is sharded, else whole."""
        from torch.distributed.checkpoint.state_dict_loader import load

        filled = {
            address: _allocate(blank, templates.get(address))
            for address, blank in tensors(skeleton)
            if blank.is_meta and spell(address) in self._keys
        }
        with _ordinary_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            load(
                {spell(at): tensor for at, tensor in filled.items()},
                storage_reader=self._reader,
                no_dist=True,
            )
        return replaced(skeleton, filled)


def shard_like(tensor: torch.Tensor, template: Any) -> torch.Tensor:
    """This rank's copy of its share of a whole tensor, on the template's device, which is the CPU if offloaded."""
    from torch.distributed.tensor import distribute_tensor

    placements = _placements(tensor, template)
    shard = distribute_tensor(tensor.detach(), template.device_mesh, placements, src_data_rank=None)
    return shard.to(template.device, copy=True)


def _allocate(blank: torch.Tensor, template: Any) -> torch.Tensor:
    if not is_sharded(template):
        return torch.empty_like(blank, device="cpu")
    if blank.shape == template.shape:
        return torch.empty_like(template, dtype=blank.dtype, requires_grad=False)
    return shard_like(torch.empty_like(blank, device="cpu"), template)


def _placements(tensor: torch.Tensor, template: Any) -> list[Any]:
    """The template's placements, less any along a dimension that a factored moment has reduced."""
    from torch.distributed.tensor import Replicate

    def fits(placement: Any) -> bool:
        dim = getattr(placement, "dim", None)
        return dim is not None and tensor.ndim == template.ndim and tensor.shape[dim] == template.shape[dim]

    return [placement if fits(placement) else Replicate() for placement in template.placements]


@contextlib.contextmanager
def _ordinary_errors() -> Iterator[None]:
    """DCP wraps the failures of all ranks in an exception that ``except Exception`` does not catch."""
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


class _IndexUnpickler(pickle.Unpickler):
    """DCP's index is a pickle. This admits the records that it is made of, and nothing that can act."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return Path
        if (module, name) == ("builtins", "getattr"):  # Early releases of Python 3.11 pickle an enum's members so.
            return _enum_member
        if name in INDEX_RECORDS.get(module, ()):
            return super().find_class(module, name)
        raise CheckpointError(f"the index of its shards asks for {module}.{name}, which is not safe to load")


def _enum_member(kind: object, name: str) -> enum.Enum:
    if isinstance(kind, type) and issubclass(kind, enum.Enum) and name in kind.__members__:
        return kind[name]
    raise CheckpointError(f"the index of its shards asks for the attribute {name!r}, which is not safe to load")
