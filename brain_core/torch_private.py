"""Every private name of torch's that the package uses, with its reason. Check these on a new release of torch."""

import contextlib
import copy
import datetime
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator
from torch.amp.grad_scaler import GradScaler, OptState
from torch.utils import _python_dispatch
from torch.utils.data import DataLoader

from brain_core.extras import imported
from brain_core.interception import intercepting

# One call serves a whole list of tensors, where the public functions cost a launch for each.
foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
flattened: Callable[[list[Tensor]], Tensor] = torch._utils._flatten_dense_tensors

# Dispatch modes, which show every operator to the diagnosis, are documented but have no public home.
DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
# The graph node whose backward pass is running, which tells the backward pass from the forward one.
current_backward_node: Callable[[], Any] = torch._C._current_autograd_node
# Whether vmap or its like is running, whose tensors cannot be read.
is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
# Whether a profiler is running. There can be only one.
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
# What BatchNorm and InstanceNorm, lazy or not, have in common: running statistics.
NormLayer = nn.modules.batchnorm._NormBase
# BatchNorm's own forward pass, which runs a SyncBatchNorm on one rank.
plain_batch_norm: Callable[[Any, Tensor], Tensor] = nn.modules.batchnorm._BatchNorm.forward

# The attribute in which a state dict keeps its modules' version numbers, which loading needs.
VERSIONS = "_metadata"
# The names under which torch.compile and checkpoint_wrapper hold a module, which get into its parameters' names.
COMPILED = "_orig_mod"
CHECKPOINTED = "_checkpoint_wrapped_module"
# The methods that initialise a module. torch's attention and Transformer have the second.
RESETS = ("reset_parameters", "_reset_parameters")
# The key in a scaler's state dict of its count of clean steps, which a resume restores without its settings.
GROWTH_COUNT = "_growth_tracker"
# The attribute with a scaler's device. Given a loss from another one, it fails with no word of the cause.
SCALER_DEVICE = "_device"
# The attribute with the name that a key of torch's table of FLOP formulas has in a profile.
PROFILED_NAME = "_qualified_op_name"
# The operator behind item(), through which values leave the tensors.
ITEM_OPERATOR = "_local_scalar_dense"
# The namespaces of the operators that communicate, and those among them that do not.
COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
LOCAL_OPERATORS = ("wait_tensor", "_wrap_tensor_autograd")
# All that the index of a distributed checkpoint is pickled with, by module. Nothing else may be unpickled.
INDEX_RECORDS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def version_of(tensor: Tensor) -> int:
    """A count of in-place writes, which shows without a look at the values that there were none."""
    return 0 if tensor.is_inference() else tensor._version


def output_shape(node: Any, output: int) -> tuple[int, ...]:
    """The shape of a result of the operator behind an autograd node."""
    return tuple(node._input_metadata[output].shape)


def saved_for_backward(node: Any, name: str) -> Any:
    """What an autograd node has kept under that name, or ``None``.

    A tensor that is checkpointed or offloaded counts as none, since reading it would run the user's code again.
    """
    raw = getattr(node, f"_raw_saved_{name}", ())
    if any(each is not None and each.unpack_hook is not None for each in (raw if isinstance(raw, tuple) else [raw])):
        return None
    return getattr(node, f"_saved_{name}", None)


class BufferSlot(NamedTuple):
    """A registered buffer's place: its key in the state dict, its owner, and its name in the owner's ``table``."""

    key: str
    owner: nn.Module
    name: str
    table: Any
    is_persistent: bool

    @property
    def tensor(self) -> Tensor | None:
        """The buffer, unless it is ``None`` or has been deleted."""
        return self.table[self.name] if self.name in self.table else None  # noqa: SIM401 (scripted modules lack .get)


def buffer_slots(root: nn.Module, *, remove_duplicate: bool = True) -> list[BufferSlot]:
    """Every buffer's place. ``named_buffers`` passes over those that are ``None``, and does not say which persist."""
    return [
        BufferSlot(f"{prefix}.{name}".lstrip("."), owner, name, table, name not in owner._non_persistent_buffers_set)
        for prefix, owner in root.named_modules(remove_duplicate=remove_duplicate)
        for table in [owner._buffers]
        for name in table.keys()  # noqa: SIM118 (a scripted module's table is not iterable)
    ]


def hooks_of(module: nn.Module) -> list[Any]:
    """The hooks on the module's passes and on its own parameters' gradients. torch has no public way to list them."""
    tables: list[Any] = [module._forward_pre_hooks, module._forward_hooks]
    tables += [module._backward_pre_hooks, module._backward_hooks]
    tables += [weight._backward_hooks for weight in module._parameters.values() if weight is not None]
    return [hook for table in tables if table for hook in table.values()]


def buffer_table(module: nn.Module) -> Any:
    """The mapping that holds the module's own buffers."""
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Those of its own buffers that its state dict leaves out."""
    return {
        name: module._buffers[name] for name in sorted(module._non_persistent_buffers_set) if name in module._buffers
    }


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own parameters. A scripted module has none that can be copied."""
    return module._parameters if isinstance(module._parameters, dict) else {}


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """What ``to`` does, with a choice for each tensor. FSDP, RNNs and metrics override it to follow the change."""
    module._apply(convert)


def forget_weak_references(root: nn.Module) -> None:
    """Those of an RNN to its weights, which ``swap_tensors`` refuses. :func:`convert_tensors` makes new ones."""
    for module in root.modules():
        if isinstance(module, nn.RNNBase):
            module._flat_weight_refs = []


def child_of(module: nn.Module, name: str) -> nn.Module | None:
    """The submodule of that name. ``get_submodule`` would also find one that a wrapper passes on."""
    return module._modules[name] if name in module._modules else None  # noqa: SIM401 (scripted modules lack .get)


def wrapped_child(module: object) -> str | None:
    """The name under which the module holds another, if it is a wrapper of ``torch.compile`` or of checkpointing."""
    if isinstance(module, imported("torch._dynamo.eval_frame", "OptimizedModule") or ()):
        return COMPILED
    checkpointing = imported("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
    return CHECKPOINTED if isinstance(module, checkpointing or ()) else None


def holder_of(tensors: list[Any]) -> nn.Module:
    """A module whose state is these tensors. A ``ParameterList`` would not hold a plain leaf tensor itself."""
    holder = nn.Module()
    holder._parameters.update({str(index): tensor for index, tensor in enumerate(tensors)})
    return holder


def adapts_on_load(module: nn.Module) -> bool:
    """Whether loading runs code that may rename or resize, as that of a quantization observer does."""
    return any(
        part._load_state_dict_pre_hooks
        or type(part).load_state_dict is not nn.Module.load_state_dict
        or not type(part)._load_from_state_dict.__module__.startswith("torch.nn.modules.")
        for part in module.modules()
    )


def has_unscaled(scaler: GradScaler, optimizer: object) -> bool:
    """Whether the user has called ``unscale_`` for the optimizer since the last update. To repeat it would be wrong."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is not OptState.READY


def overflows_found(scaler: GradScaler, optimizer: object) -> list[Tensor]:
    """What ``unscale_`` has found for the optimizer: on each device, 1 if a gradient was not finite."""
    return list(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())


class SteerableLoader(DataLoader[Any]):
    """Fetches what ``requests`` yields once that is set, while ``sampler`` and ``batch_sampler`` stay the user's."""

    requests: Any = None

    @property
    def _index_sampler(self) -> Any:
        return super()._index_sampler if self.requests is None else self.requests


def has_started_workers(loader: Any) -> bool:
    """Whether persistent workers are running. Starting them draws a random number, and reusing them does not."""
    return getattr(loader, "_iterator", ()) is not None


def has_reached_end(batches: object) -> bool:
    """Whether a loader without workers has met the end of its stream, as it does when it makes a short last batch."""
    return bool(getattr(getattr(batches, "_dataset_fetcher", None), "ended", False))


def stop_persistent_workers(loader: Any) -> None:
    """Have the next iteration start new workers, if the loader would reuse its own."""
    if getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", None) is not None:
        loader._iterator._shutdown_workers()
        loader._iterator = None
        loader._initial_iter_for_state_dict = False  # Else torchdata's loader would expect to find that iterator.


def loader_with(loader: Any, **settings: Any) -> Any:
    """A copy of the loader with other samplers, which torch lets nobody assign. It has no workers yet."""
    duplicate = copy.copy(loader)
    vars(duplicate).update(settings, _iterator=None, _initial_iter_for_state_dict=False)
    return duplicate


def run_through(ddp: nn.Module, forward: Callable[[], Tensor]) -> Any:
    """Have DDP prepare for the backward pass of ``forward``, in place of its module's, whose inputs are unknown."""
    with intercepting(ddp, "_run_ddp_forward", lambda _: forward()):
        return ddp()


def share_buffers(ddp: Any) -> None:
    """Give every rank the buffers of rank 0 in one call, as DDP does before a forward pass that goes through it."""
    if ddp.modules_buffers:
        ddp._sync_buffers()


def forget_fsdp_pass(module: Any) -> None:
    """If this sharded module is an outermost one, drop what an unfinished pass has left, by hand in torch 2.11."""
    root = module._get_fsdp_state()
    if not root._is_root:
        return
    if hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
        return
    for state in root._state_ctx.all_states:
        state._modules_to_run_forward.clear()
        state._training_state = idle = type(state._training_state).IDLE
        for group in getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group]):
            group.finalize_backward()
            group._training_state = idle
            group._partial_reduce_output = None
    root._comm_ctx.post_forward_order.clear()
    root._state_ctx.iter_forward_root = None
    root._state_ctx.post_backward_final_callback_queued = False


def dtensor_of(local: Tensor, mesh: Any, placements: Any, shape: torch.Size, stride: tuple[int, ...]) -> Tensor:
    """A DTensor that stays on the device of its ``local`` values. ``from_local`` would move an offloaded one."""
    from torch.distributed.tensor import DTensor

    blank = DTensor.from_local(local.to("meta"), mesh, placements, shape=shape, stride=stride)
    return DTensor(local, blank._spec, requires_grad=False)


def abort_process_groups() -> None:
    """Leave every process group without waiting for the other ranks, as ``destroy_process_group`` would."""
    torch.distributed.distributed_c10d._abort_process_group()


def timeout_of(group: Any, device: torch.device) -> datetime.timedelta | None:
    """How long the group's collectives on that device wait, if its backend says. torch can only set that in public."""
    try:
        timeout: datetime.timedelta = group._get_backend(device).options._timeout
    except (AttributeError, RuntimeError):
        return None
    return timeout


def keep_seeds_from_dtensor(mesh: Any) -> None:
    """Make DTensor's random tracker now. Made at the first random operator, it gives all ranks the state of rank 0."""
    from torch.distributed.tensor import _random

    if mesh.device_type != "cpu" and _random._rng_tracker is None and _random.is_rng_supported_mesh(mesh):
        _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)


def collectives_begun() -> int:
    """How many this rank has begun, in all its groups. Ranks that are in step have the same count."""
    count = 0
    group: Any
    for group in list(torch.distributed.distributed_c10d._world.pg_map) if torch.distributed.is_available() else ():
        with contextlib.suppress(RuntimeError):  # Some backends keep no count.
            count += group._get_sequence_number_for_group()
    return count


def is_compiler_busy() -> bool:
    """Whether any thread is compiling a forward or a backward pass. ``is_compiling`` misses the latter."""
    handler = imported("torch._dynamo.callback", "callback_handler")
    return handler is not None and handler._CompilationCallbackHandler__pending_callbacks_counter > 0


def schema_of(operator: Any) -> Any:
    """Says which arguments an operator writes to. One that takes functions, such as ``flex_attention``, has none."""
    return None if isinstance(operator, HigherOrderOperator) else operator._schema


@contextlib.contextmanager
def custom_operators_visible() -> Iterator[None]:
    """Since torch 2.14, a custom operator that is defined in Python takes a shortcut past the profiler."""
    with contextlib.ExitStack() as stack:
        for definition in list(torch._library.custom_ops.OPDEFS.values()):
            operator: Any = definition._opoverload
            if getattr(operator, "_pyobj_dispatcher", None) is not None:
                operator._enable_pyobj_dispatch(False)
                stack.callback(operator._enable_pyobj_dispatch, True)
        yield
