"""`sim`, a stand-in for a GPU, written in Python on torch's PrivateUse1 backend.

Its memory is the host's, and its kernels are the CPU's. Like CUDA it refuses mixed devices and `.numpy()`, runs
backward on another thread, and turns a bad index into an assert after which every call raises. Unlike CUDA its
main stream is synchronous, and it has no pinned memory. It counts waits, launches and bytes.

Importing it changes the process for good, so it needs a process of its own. It is written for torch 2.13.
"""

# ruff: noqa: SLF001

import math
import os
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

import lightning.pytorch as pl
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten, Key = torch.ops.aten, torch._C.DispatchKey
_CPU = torch._C.DispatchKeySet(Key.CPU)
_TORCH = os.path.dirname(torch.__file__)

_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "repeat_interleave", "bincount"}
_TAKES_CPU_TENSORS = {"index", "_index_put_impl_", "_ctc_loss", "_ctc_loss_backward"}
_ASSERTS = {
    *("index", "_index_put_impl_", "index_select", "index_add", "index_copy", "index_fill_", "take", "put_"),
    *("gather", "scatter", "scatter_add", "scatter_reduce", "masked_scatter_", "_embedding_bag"),
    *("nll_loss_forward", "nll_loss2d_forward", "binary_cross_entropy", "multinomial", "bernoulli_", "_assert_async"),
}


class State:
    waits: ClassVar = Counter()
    """By the innermost line outside torch."""
    launches = 0
    """A `_foreach_` op that the guard uses counts once, as it would if CUDA fitted it into one kernel."""
    live = peak = 0
    capacity = math.inf
    failure = None
    """The assert that has ended the device."""
    has_float64 = True
    generator = torch.Generator().manual_seed(0)

    @classmethod
    def reset(cls):
        cls.failure, cls.capacity, cls.has_float64, cls.peak = None, math.inf, True, cls.live


class _Event:
    """Waiting for one leaves the device its later work, so that does not count as a wait."""

    def record(self):
        pass

    def synchronize(self):
        _launch()


class _Backend(_DummyBackendModule):
    def get_rng_state(self, device=None):
        return State.generator.get_state()

    def set_rng_state(self, state, device=None):
        State.generator.set_state(state)

    def manual_seed(self, seed):
        State.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    Event = _Event


_setup_privateuseone_for_python_backend("sim", _Backend())
DEVICE = torch.device("sim", 0)


# Memory


def _free(size):
    State.live -= size


def _to_device(host, into=None):
    """A tensor of the device on the memory of a CPU tensor."""
    if host.dtype is torch.float64 and not State.has_float64:
        raise TypeError("sim does not support float64")
    memory = host.untyped_storage()
    if State.live + (size := memory.nbytes()) > State.capacity:
        raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size:,} bytes")
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, size)
    storage.host = memory
    State.live += size
    State.peak = max(State.peak, State.live)
    weakref.finalize(memory, _free, size)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _to_host(value):
    """A CPU tensor on the memory of a tensor of the device."""
    if isinstance(value, torch.device) and value.type == "sim":
        return torch.device("cpu")
    if not _is_on_device(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype)
    layout = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().host, *layout)


@contextmanager
def pointers(*tensors):
    """The tensors' memory, to read and write as a Triton kernel does, unseen by the dispatcher and by autograd."""
    with _disable_current_modes(), torch.no_grad():
        yield [_to_host(tensor) for tensor in tensors]


# Kernels


def _map(function, value):
    """Without `tree_map`, whose reference cycles would keep memory alive until the next collection."""
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_map(function, item) for item in value)
    return function(value)


def _wait(why):
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith((_TORCH, __file__)):
        frame = frame.f_back
    State.waits[f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno} {why}"] += 1


def _launch():
    if State.failure:
        raise RuntimeError(f"sim error: device-side assert triggered ({State.failure})")
    State.launches += 1


@contextmanager
def _own_generator(op):
    if torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    with torch.random.fork_rng(devices=[], device_type="sim"):
        torch.set_rng_state(State.generator.get_state())
        yield
        State.generator.set_state(torch.get_rng_state())


def _kernel(op, *args, **kwargs):
    _launch()
    name, given = op.overloadpacket.__name__, []
    _map(lambda value: isinstance(value, torch.Tensor) and given.append(value), (args, kwargs))
    if name not in _TAKES_CPU_TENSORS and any(not _is_on_device(t) and (t.dim() or name == "cat") for t in given):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and cpu in {op}")
    if name in _WAITS or (name == "index" and any(tensor.dtype is torch.bool for tensor in given[1:])):
        _wait(name)
    hosts = {id(tensor): _to_host(tensor) for tensor in given}
    args, kwargs = _map(lambda value: hosts[id(value)] if id(value) in hosts else _to_host(value), (args, kwargs))
    try:
        with _own_generator(op):
            result = op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        if name in _ASSERTS:
            State.failure = f"{name}: {error}"
            _launch()
        raise
    for tensor in given:
        if tensor.shape != hosts[id(tensor)].shape:  # An `out` that was resized.
            _to_device(hosts[id(tensor)], into=tensor)
    originals = {id(hosts[id(tensor)]): tensor for tensor in given}

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)] if id(value) in originals else _to_device(value)

    return _map(back, result)


def _copy(source, target, non_blocking=False):
    _launch()
    if _is_on_device(source) != _is_on_device(target) and not non_blocking and source.numel():
        _wait("to host" if _is_on_device(source) else "to device")
    _to_host(target).copy_(_to_host(source))
    return target


def _empty(size, dtype=None, memory_format=None, **placement):
    return _to_device(torch.empty(size, dtype=dtype, memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **placement):
    return _to_device(torch.empty_strided(size, stride, dtype=dtype))


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        _to_device(torch.empty(size, dtype=tensor.dtype), into=tensor)
    return tensor


def _autocast(op, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype("sim")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(Key.AutocastPrivateUse1)):
        return op(*(arg.to(dtype) if _is_on_device(arg) and arg.is_floating_point() else arg for arg in args), **kwargs)


def _register():
    """Return the libraries, whose kernels last as long as they do."""
    fallbacks, ops = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallbacks.fallback(_kernel, "PrivateUse1")
    kernels = {"empty.memory_format": _empty, "empty_strided": _empty_strided, "_copy_from": _copy, "resize_": _resize}
    for view in (aten.view, aten.as_strided, aten._reshape_alias, aten.unfold, aten.view_as_real, aten.view_as_complex):
        kernels[view.default] = partial(view.default.redispatch, _CPU)
    set_storage = aten.set_.source_Storage_storage_offset
    kernels[set_storage] = partial(set_storage.redispatch, _CPU)
    for op in (aten._foreach_copy_.default, aten.convolution.default, aten.convolution_backward.default):
        kernels[op] = partial(_kernel, op)
    kernels[aten._foreach_norm.Scalar] = partial(_kernel, aten._foreach_norm.Scalar)
    for op, kernel in kernels.items():
        ops.impl(op, kernel, "PrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for op in (aten.linear.default, aten.matmul.default):
        ops.impl(op, partial(_autocast, op, None), "AutocastPrivateUse1")
    for op in (aten.mse_loss.default, aten.log.default, aten.cross_entropy_loss.default):
        ops.impl(op, partial(_autocast, op, torch.float32), "AutocastPrivateUse1")
    return fallbacks, ops


_libraries = _register()


# Saving and copying, for which the device has no allocator in C++


def _storage_to_cpu(storage, original=torch.UntypedStorage.cpu):
    if storage.device.type != "sim":
        return original(storage)
    _launch()
    return storage.host


def _clone_storage(storage, original=torch.UntypedStorage.clone):
    if storage.device.type != "sim":
        return original(storage)
    return _to_device(torch.empty(0, dtype=torch.uint8).set_(storage.host.clone())).untyped_storage()


torch.UntypedStorage.cpu, torch.UntypedStorage.clone = _storage_to_cpu, _clone_storage
torch.serialization.register_package(
    5,
    lambda storage: "sim:0" if storage.device.type == "sim" else None,
    lambda storage, location: storage if location.startswith("sim") else None,
)


# Lightning


class Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE] * devices


def options(precision="32-true", **scaler):
    """Keywords for a Trainer."""
    chosen = {"accelerator": Accelerator(), "strategy": pl.strategies.SingleDeviceStrategy(DEVICE)}
    if "mixed" not in precision:
        return chosen | {"precision": precision}
    scaler = torch.amp.GradScaler("sim", **scaler) if precision == "16-mixed" else None
    return chosen | {"plugins": [pl.plugins.MixedPrecision(precision, "sim", scaler)]}
