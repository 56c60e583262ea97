"""An accelerator in pure Python, which shows without a GPU the faults that a CPU hides.

Its tensors lie in main memory and use the CPU's kernels, but torch takes them for another device's. As on CUDA,
mixing devices is an error, memory can run out, and random numbers come from the device's own generator. A non-blocking
copy to the host arrives only when the host next waits, and recurrent layers follow cuDNN's rules. Every kernel,
transfer and host read is recorded.

A process cannot get rid of it again, so it lives in a worker: ``call(function, *arguments)`` runs a function there,
which may then use the device ``NAME``. It has no sparse tensors and no collectives, and torch aborts the worker if a
hook raises an error inside a backward pass.
"""

import atexit
import concurrent.futures
import contextlib
import functools
import gc
import itertools
import multiprocessing
import sys
import time
import weakref
from pathlib import Path

import torch
from torch.utils import backend_registration

from brain_core import host

NAME = "standin"
_WIDE, _AUTOCAST = ("mse_loss", "cross_entropy_loss", "layer_norm"), ("linear", "matmul", "conv1d", "conv2d")
# These only describe memory anew, so the CPU's code serves as it is.
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
# The host must wait for these, to learn a value or the size of the result.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_consecutive"}
_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# These take indices or lengths from the host.
_MIXERS = {"index", "index_put_", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}
_HOST, _CPU_KERNELS = torch.device("cpu"), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten


# The worker


def call(function, *arguments, **keywords):
    """Return what the function returns in a process with the stand-in. It must be importable by its name."""
    try:
        return _worker().submit(function, *arguments, **keywords).result()
    except concurrent.futures.BrokenExecutor:
        _worker.cache_clear()
        raise


@functools.cache
def _worker():
    worker = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), initializer=install)
    atexit.register(_worker.cache_clear)
    return worker


# What a test can see


class Record:
    """What has happened on the device. Each entry is the operator and the line of the package that led to it.

    Attributes:
        reads: The host has waited for values.
        blocking_uploads: The host has waited for a copy to the device, and so for all work before it.
        uploads: Every copy to the device.
        kernels: Every launch.
    """

    def __init__(self):
        self.reads, self.blocking_uploads, self.uploads, self.kernels = [], [], [], []


_records = []


@contextlib.contextmanager
def recording():
    """Yield the :class:`Record` of the block."""
    _records.append(record := Record())
    try:
        yield record
    finally:
        _records.remove(record)


def _note(kind, operator):
    if kind in ("reads", "blocking_uploads"):
        _deliver()
    if _records:
        frame = sys._getframe()
        while frame and not frame.f_globals.get("__name__", "").startswith("brain_core."):
            frame = frame.f_back
        line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "the test"
        for record in _records:
            getattr(record, kind).append(f"{operator} at {line}")


class _Memory:
    """The bytes on the device. A test may set ``peak`` back to ``used``."""

    def __init__(self):
        self.used, self.peak, self.limit = 0, 0, float("inf")

    @contextlib.contextmanager
    def limited(self, room):
        """Have no more than this many bytes free at the block's start."""
        gc.collect()
        self.limit = self.used + room
        try:
            yield
        finally:
            self.limit = float("inf")

    def take(self, size):
        if self.used + size > self.limit:
            raise torch.OutOfMemoryError(f"{NAME} out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak = max(self.peak, self.used)

    def free(self, size):
        self.used -= size


memory = _Memory()


# Tensors. Each storage of the device's is a second name for one of the host's, which it keeps alive.


def _is_ours(value):
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type == NAME


def _adopt(storage):
    memory.take(storage.nbytes())
    ours = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device(NAME, 0), storage.nbytes())
    ours.on_host = storage
    weakref.finalize(storage, memory.free, storage.nbytes())
    return ours


def _point(tensor, storage, offset, shape, strides=()):
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, storage, offset, shape, strides)


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _lowered(tensor):
    """The same memory as a tensor of the host's."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().on_host, *_layout(tensor))


def _raised(tensor):
    """A new tensor of the host's as one of the device's."""
    blank = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    return _point(blank, _adopt(tensor.untyped_storage()), *_layout(tensor))


def _each(function, value):
    return type(value)(_each(function, item) for item in value) if type(value) in (list, tuple) else function(value)


# Kernels


def _launch(operator, *arguments, **keywords):
    name, lent = operator.overloadpacket.__name__, {}

    def lower(value):
        if _is_ours(value):
            lowered = _lowered(value)
            lent[id(lowered)] = value, lowered
            return lowered
        if isinstance(value, torch.Tensor) and name not in _MIXERS and (value.ndim or name == "cat"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME}:0 and cpu.")
        return _HOST if isinstance(value, torch.device) else value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        return lent[id(value)][0] if id(value) in lent else _raised(value)

    is_foreach = name.startswith("_foreach_")
    if is_foreach and not _is_one_kernel(name, arguments):
        return operator.redispatch(_CPU_KERNELS, *arguments, **keywords)  # A loop over the tensors, as on CUDA.
    _refuse_as_cuda_does(name, arguments, keywords)
    is_masking = name == "index" and any(_is_ours(each) and each.dtype is torch.bool for each in arguments[1])
    if name in _MIXERS and name.lstrip("_").startswith("index") and not all(map(_is_placed, arguments[1])):
        _note("blocking_uploads", name)
    if name in _READS or is_masking or (name == "repeat_interleave" and keywords.get("output_size") is None):
        _note("reads", name)
    elif not name.startswith(("empty", "resize")):
        _note("kernels", name)
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    if name.startswith("bitwise"):  # Given a number, they have wrapped it in a tensor, which arrives as a number again.
        operator = operator.overloadpacket
    with _backend.drawing() if draws else contextlib.nullcontext():
        result = operator(*_each(lower, arguments), **{key: _each(lower, value) for key, value in keywords.items()})
    for ours, lowered in lent.values():
        if ours.shape != lowered.shape:  # It was given to be resized and filled.
            copy = lowered.clone()
            _point(ours, _adopt(copy.untyped_storage()), *_layout(copy))
    if is_foreach and name.endswith("_"):
        torch.autograd.graph.increment_version(arguments[0])
    return _each(lift, result)


def _refuse_as_cuda_does(name, arguments, keywords):
    is_on_host = bool(arguments) and isinstance(arguments[0], torch.Tensor) and not _is_ours(arguments[0])
    if is_on_host and (name.endswith("_") or name == "index"):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} is applied to one on the cpu.")
    if any(isinstance(each, torch.Generator) for each in (*arguments, *keywords.values())):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'.")
    if name in ("mm", "bmm", "addmm", "mv", "dot") and not (
        arguments[0].is_floating_point() or arguments[0].is_complex()
    ):
        raise NotImplementedError(f"{name} is not implemented for {arguments[0].dtype}.")


def _is_placed(index):
    return index is None or _is_ours(index)


def _is_one_kernel(name, arguments):
    """A foreach call needs one device and one dtype. Only a copy may go from one dtype to another."""
    lists = [each for each in arguments if isinstance(each, list) and isinstance(each[0], torch.Tensor)]
    groups = lists if name == "_foreach_copy_" else [[tensor for each in lists for tensor in each]]
    return all(all(map(_is_ours, group)) and len({tensor.dtype for tensor in group}) == 1 for group in groups)


# Copies

_pinned = weakref.WeakSet()
_in_flight = []


def _pin(tensor):
    _pinned.add(tensor.untyped_storage())
    return tensor


def _copy(source, target, non_blocking=False):
    if not _is_ours(target):
        return _download(source, target, non_blocking)
    _note("kernels" if _is_ours(source) else "uploads", "copy")
    if not (_is_ours(source) or non_blocking):
        _note("blocking_uploads", "copy")
    _lowered(target).copy_(_lowered(source) if _is_ours(source) else source)
    return target


def _download(source, target, non_blocking):
    """A copy to pageable memory always blocks. Until one to pinned memory has arrived, each value there is wrong."""
    values = _lowered(source)
    if not (non_blocking and target.untyped_storage() in _pinned):
        _note("reads", "copy")
        return target.copy_(values)
    _in_flight.append((target.data, values.clone()))
    return target.fill_(torch.nan) if target.is_floating_point() else target.copy_(values == 0)


def _deliver():
    while _in_flight:
        target, values = _in_flight.pop(0)
        target.copy_(values)


def _to_copy(tensor, *, non_blocking=False, **settings):
    """For a non-blocking copy to the host, torch allocates pinned memory."""
    settings["device"] = settings.get("device") or tensor.device
    target = torch.empty_like(tensor, **settings)
    return (_pin(target) if non_blocking and target.is_cpu else target).copy_(tensor, non_blocking)


# Recurrent layers


class _Crossing(torch.autograd.Function):
    """Takes a tensor to the host or back, and its gradient the other way, with no transfer on the record."""

    @staticmethod
    def forward(ctx, tensor, has_backward):
        ctx.has_backward = has_backward
        return _lowered(tensor).clone() if _is_ours(tensor) else _raised(tensor.clone())

    @staticmethod
    def backward(ctx, grad):
        if not ctx.has_backward:
            raise RuntimeError("cudnn RNN backward can only be called in training mode")
        return _Crossing.forward(ctx, grad, True), None


def _rnn(operator, *arguments):
    """cuDNN has a backward pass only for a forward pass in training mode, and a generator of its own for dropout."""
    named = dict(zip((each.name for each in operator._schema.arguments), arguments, strict=True))
    uses_cudnn = torch.backends.cudnn.enabled
    has_backward = named["train"] or not uses_cudnn
    _note("kernels", "rnn")
    lowered = _each(lambda it: _Crossing.apply(it, has_backward) if _is_ours(it) else it, arguments)
    with _backend.drawing(for_cudnn=uses_cudnn and named["train"] and named["dropout"] > 0):
        return _each(lambda it: _Crossing.apply(it, True), operator(*lowered))


# All operators


def _autocast(operator, is_wide, *arguments, **keywords):
    dtype = torch.float32 if is_wide else torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        cast = _each(lambda it: it.to(dtype) if _is_ours(it) and it.is_floating_point() else it, arguments)
        return operator(*cast, **keywords)


def _kernels():
    """Each operator's name, and what stands in for it."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    kernels = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, name = qualified.partition("::")
        if space == "aten" and (has_kernel(qualified, "CPU") or name.startswith(("_foreach_", "convolution"))):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(aten, packet), overload or "default")
            is_view = packet in _VIEWS or packet == "is_set_to"
            kernels[name] = functools.partial(
                *((operator.redispatch, _CPU_KERNELS) if is_view else (_launch, operator))
            )
    kernels["_copy_from"] = _copy
    kernels["_to_copy"] = _to_copy
    kernels["set_.source_Storage_storage_offset"] = _point
    kernels["set_.source_Storage"] = lambda it, storage: _point(it, storage, 0, [storage.nbytes() // it.element_size()])
    return kernels


# The device


class _Backend(backend_registration._DummyBackendModule):
    """What ``torch.cuda`` is to CUDA."""

    def __init__(self):
        self._generator = torch.Generator()
        self._cudnn_generator = None

    def manual_seed_all(self, seed):
        self.set_rng_state(torch.Generator().manual_seed(seed + 1).get_state())  # Not the numbers of the host.

    def get_rng_state(self, device=None):
        return self._generator.get_state()

    def set_rng_state(self, state, device=None):
        self._generator.set_state(state)
        self._cudnn_generator = None

    @contextlib.contextmanager
    def drawing(self, for_cudnn=False):
        """Have the CPU's kernels draw from the device's generator, or from cuDNN's.

        The state of cuDNN's cannot be read. It is seeded from the device's at its first use after that was set.
        """
        if for_cudnn and self._cudnn_generator is None:
            seed = int(torch.randint(2**31, (), generator=self._generator))
            self._cudnn_generator = torch.Generator().manual_seed(seed)
        generator = self._cudnn_generator if for_cudnn else self._generator
        hosts = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def device(self, device):
        return contextlib.nullcontext()

    def synchronize(self, device=None):
        _note("reads", "synchronize")


_backend = _Backend()


class _Event:
    """Work is done when it is launched, so the host's clock serves."""

    def __init__(self, device=None, *, enable_timing=False):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def synchronize(self):
        _backend.synchronize()

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000


def _bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _replace_what_needs_an_allocator():
    """torch has no way to register an allocator or an event from Python, and crashes for want of one."""
    storage, clone, cpu = torch.UntypedStorage, torch.UntypedStorage.clone, torch.UntypedStorage.cpu
    storage.clone = lambda self: _bytes_of(self).clone().untyped_storage() if _is_ours(self) else clone(self)
    storage.cpu = lambda self: _bytes_of(self).cpu().untyped_storage() if _is_ours(self) else cpu(self)
    torch.serialization.register_package(
        0,
        lambda saved: f"{NAME}:0" if _is_ours(saved) else None,
        lambda loaded, place: _bytes_of(loaded).to(NAME).untyped_storage() if place.startswith(NAME) else None,
    )
    torch.accelerator.memory_allocated = lambda device=None: memory.used
    torch.accelerator.max_memory_allocated = lambda device=None: memory.peak
    torch.accelerator.empty_cache = lambda: None
    torch.accelerator.synchronize = _backend.synchronize
    torch.Event = _Event
    torch.Tensor.pin_memory = lambda self: _pin(self.clone())
    torch.Tensor.is_pinned = lambda self: self.untyped_storage() in _pinned


@functools.cache
def install():
    """Make the stand-in this process's accelerator, for good. The kernels last as long as what this returns."""
    import torch._dynamo  # Optimizers import it, and it wants torch's own Event.

    torch.set_num_threads(1)
    backend_registration._setup_privateuseone_for_python_backend(NAME, _backend)
    operators, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in _kernels().items():
        operators.impl(name, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # So that a module that moves keeps its parameter objects.
        operators.impl(
            "_has_compatible_shallow_copy_type", lambda *both: all(it.is_cpu or _is_ours(it) for it in both), key
        )
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_WIDE, *_AUTOCAST):
        cast = functools.partial(_autocast, getattr(aten, name).default, name in _WIDE)
        operators.impl(name, cast, "AutocastPrivateUse1")
    for name, overload in itertools.product(_RNNS, ("input", "data")):
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            operators.impl(f"{name}.{overload}", functools.partial(_rnn, getattr(getattr(aten, name), overload)), key)
    _replace_what_needs_an_allocator()
    host.NON_BLOCKING.add(NAME)
    return operators, others
