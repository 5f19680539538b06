"""Running a module in fp32 inside an autocast region."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.runtime import containers
from lightning_nanguard.runtime.patching import is_patched, patch

AUTOCAST_DTYPES = {
    "16-mixed": torch.float16,
    "fp16": torch.float16,
    "bf16-mixed": torch.bfloat16,
    "bf16": torch.bfloat16,
}
"""By Lightning's and Accelerate's names."""


def to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def without_fp8() -> AbstractContextManager[Any]:
    """Transformer Engine has an autocast of its own."""
    engine = sys.modules.get("transformer_engine.pytorch")
    return engine.fp8_autocast(enabled=False) if engine else nullcontext()


@contextmanager
def in_other(device_type: str, dtype: torch.dtype) -> Iterator[None]:
    """Autocast to `dtype`, or turn autocast off for fp32."""
    is_half = dtype is not torch.float32
    autocast = torch.autocast(device_type, dtype if is_half else None, enabled=is_half, cache_enabled=False)
    with default_dtype(torch.float32), without_fp8(), autocast:
        yield


def run_in_float32(stack: ExitStack, module: nn.Module, device_type: str) -> None:
    patch(stack, module, partial(call_in_float32, device_type), "forward")


def runs_in_float32(module: nn.Module) -> bool:
    return is_patched(module, "forward", call_in_float32)


def call_in_float32(device_type: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` outside autocast, on inputs cast to fp32."""
    with torch.autocast(device_type, enabled=False), without_fp8():
        return forward(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})


def _widen(value: Any) -> Any:
    """Cast the half tensors in an argument. An object, or a container with none, stays the same, as a cache must."""
    if isinstance(value, Tensor):
        return to_float32(value)
    if type(value) is not dict and not isinstance(value, list | tuple):
        return value
    return containers.walk(value, lambda path, leaf: to_float32(leaf) if isinstance(leaf, Tensor) else leaf)
