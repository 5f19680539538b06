"""Running a module in fp32 inside an autocast region."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.runtime import shadow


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


def _forward_in_float32(forward: Callable[..., Any], device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return forward(*map(_widen, args), **{name: _widen(value) for name, value in kwargs.items()})


def _widen(value: Any) -> Any:
    """Cast the half tensors in an argument. A container with none stays the same object, as a cache must."""
    if isinstance(value, Tensor):
        return to_float32(value)
    if type(value) is dict:
        wide = {key: _widen(item) for key, item in value.items()}
        return value if all(wide[key] is item for key, item in value.items()) else wide
    if isinstance(value, list | tuple):
        items = [_widen(item) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def is_kept_in_float32(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _forward_in_float32


def kept_in_float32(module: nn.Module, device_type: str) -> AbstractContextManager[None]:
    """Run `module` outside autocast, on inputs cast to fp32. Its parameters and their names stay as they are."""
    forward = functools.partial(_forward_in_float32, module.forward, device_type)
    forward.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
    return shadow.replaced(module, "forward", forward)
