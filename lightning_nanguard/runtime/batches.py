"""Reaching the tensors in a batch, whatever holds them."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

_MAX_DEPTH = 8


def attributes(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass, or of an object that Lightning would move to the device."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if hasattr(value, f.name)}
    movable = hasattr(type(value), "to") and hasattr(value, "__dict__") and not isinstance(value, nn.Module)
    return vars(value) if movable or isinstance(value, SimpleNamespace) else None


def map_tensors(value: Any, function: Callable[[Tensor], Any], depth: int = _MAX_DEPTH) -> Any:
    """Copy the containers of `value`, passing each tensor through `function`."""
    if isinstance(value, Tensor):
        return function(value)
    kind = type(value)
    if depth == 0 or kind in (int, float, str):
        return value
    if kind is list or kind is tuple:
        return kind([map_tensors(item, function, depth - 1) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(kind, [map_tensors(item, function, depth - 1) for item in value])
    if isinstance(value, MutableMapping) and (isinstance(value, dict) or isinstance(getattr(value, "data", 0), dict)):
        twin = copy.copy(value)
        if not isinstance(value, dict):
            twin.data = dict(value.data)  # type: ignore[attr-defined]
        for key, item in value.items():
            twin[key] = map_tensors(item, function, depth - 1)
        return twin
    if (fields := attributes(value)) is not None:
        twin = copy.copy(value)
        for name, item in fields.items():
            object.__setattr__(twin, name, map_tensors(item, function, depth - 1))
        return twin
    return value


def named_tensors(value: Any, name: str = "batch", depth: int = _MAX_DEPTH) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in `value`, with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
        return
    children: list[tuple[str, Any]] = []
    if depth == 0:
        return
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        children = [(f".{key}", item) for key, item in zip(value._fields, value, strict=True)]
    elif isinstance(value, list | tuple):
        children = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif isinstance(value, MutableMapping):
        children = [(f"[{key!r}]", item) for key, item in value.items()]
    elif (fields := attributes(value)) is not None:
        children = [(f".{key}", item) for key, item in fields.items()]
    for suffix, item in children:
        yield from named_tensors(item, name + suffix, depth - 1)


def length(batch: Any) -> int | None:
    """The number of rows: the first dimension that most of its tensors share. A tie goes to a time-first layout."""
    shapes = [tensor.shape for _, tensor in named_tensors(batch) if tensor.dim() and not tensor.is_nested]
    first, second = (Counter(shape[axis] for shape in shapes if len(shape) > axis) for axis in (0, 1))
    return max(first, key=lambda size: (first[size], second[size]), default=None)
