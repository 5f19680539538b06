"""What a tensor, or the inputs of an op, held."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.runtime import tensors

Position = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape, and an index into it."""


class Contents(NamedTuple):
    nan: bool = False
    plus_inf: bool = False
    minus_inf: bool = False
    peak: float = 0.0
    """The largest magnitude, if all values are finite."""

    @property
    def kinds(self) -> list[bool]:
        """`True` if there are NaNs, and then `False` if there are Infs."""
        return [True] * self.nan + [False] * (self.plus_inf or self.minus_inf)

    def word(self, nan: bool) -> str:
        return "NaN" if nan else "inf" if self.plus_inf else "-inf"


def _bounds(numbers: Tensor, change: Callable[[Tensor], Tensor] = lambda chunk: chunk) -> tuple[float, float]:
    """The least and the greatest value, or NaN twice. `change` gets one chunk at a time, which bounds its memory."""
    pairs = [torch.aminmax(change(chunk)) for chunk in tensors.chunks(numbers)]
    found = tensors.to_numbers([bound for pair in pairs for bound in pair])
    return (math.nan, math.nan) if any(map(math.isnan, found)) else (min(found), max(found))


def contents(tensor: Tensor) -> Contents:
    if not tensors.is_float(tensor) or not (numbers := tensors.values(tensor)).numel():
        return Contents()
    low, high = _bounds(numbers)
    if nan := math.isnan(high):
        low, high = _bounds(numbers, lambda chunk: chunk.nan_to_num(0, math.inf, -math.inf))
    plus_inf, minus_inf = high == math.inf, low == -math.inf
    return Contents(nan, plus_inf, minus_inf, 0.0 if nan or plus_inf or minus_inf else max(-low, high))


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def mask(tensor: Tensor, nan: bool | None) -> Tensor:
    """Where a dense tensor is NaN, or Inf, or with `None` either."""
    found = torch.empty(tensor.shape, dtype=torch.bool, device=tensor.device)
    for chunk, target in zip(tensors.chunks(tensor), tensors.chunks(found), strict=True):
        target.copy_(~chunk.isfinite() if nan is None else chunk.isnan() if nan else chunk.isinf())
    return found


def first_bad(tensor: Tensor, nan: bool) -> Position | None:
    if not is_dense(tensor):
        return None
    flat = mask(tensor, nan).reshape(-1).view(torch.uint8).argmax().item()
    return tuple(tensor.shape), tuple(map(int, np.unravel_index(int(flat), tensor.shape)))


def peak(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    numbers = tensors.values(tensor)
    return _bounds(numbers, lambda chunk: chunk.abs().nan_to_num(0, 0, 0))[1] if numbers.numel() else 0.0


def describe_inputs(name: str, named: Mapping[str, Any], position: Position | None, pointwise: bool) -> str:
    """For an elementwise op, its arguments at `position`, as a call. For any other, the range of each tensor."""
    arguments = {key: value for key, value in named.items() if key != "out"}
    inputs = [value for value in arguments.values() if isinstance(value, Tensor) and not value.is_complex()]
    if pointwise and position and inputs and all(map(is_dense, inputs)):
        shape, index = position
        if torch.broadcast_shapes(*(tensor.shape for tensor in inputs)) == shape:
            shown = [
                wording.number(float(value.expand(shape)[index] if isinstance(value, Tensor) else value))
                for key, value in arguments.items()
                if key != "reduction" and (any(value is tensor for tensor in inputs) or type(value) in (int, float))
            ]
            return f"{name}({', '.join(shown)})" + (f" at {list(index)} of {list(shape)}" if shape else "")
    first = "addend" if "add" in name and "mm" in name else "input"
    ranges = [
        f"{first if key == 'self' else key} {_range(value)}"
        for key, value in arguments.items()
        if isinstance(value, Tensor) and value.numel()
    ]
    return "; ".join(ranges[:4])


def _finite_or(chunk: Tensor, other: float) -> Tensor:
    return chunk.nan_to_num(other, other, other) if chunk.is_floating_point() else chunk.float()


def _range(tensor: Tensor) -> str:
    numbers = tensors.values(tensor)
    ((bad, size),) = tensors.count_nonfinite([numbers])
    parts = []
    if bad < size:
        low = wording.number(_bounds(numbers, lambda chunk: _finite_or(chunk, math.inf))[0])
        high = wording.number(_bounds(numbers, lambda chunk: _finite_or(chunk, -math.inf))[1])
        parts.append(f"all {low}" if low == high else f"from {low} to {high}")
    if bad:
        found = contents(tensor)
        parts.append(f"{bad:,} {' or '.join(map(found.word, found.kinds))}")
    return f"{'' if tensor.is_nested else list(tensor.shape)} {' and '.join(parts)}"


def row_guesses(tensor: Tensor, length: int, nan: bool | None) -> list[tuple[bool, tuple[int, ...]]]:
    """Ways to read a batch's rows off a tensor in which some are bad, and whether each is the plain one."""
    if not tensor.dim() or not is_dense(tensor):
        return []
    bad, layouts = mask(tensor, nan), []
    if len(bad) % length == 0:
        layouts.append((len(bad) == length, bad.reshape(length, -1)))
        if len(bad) > length:  # Time first, then flattened.
            layouts.append((False, bad.reshape(len(bad) // length, length, -1).transpose(0, 1)))
    if bad.dim() > 1 and bad.shape[1] == length:
        layouts.append((False, bad.transpose(0, 1)))
    guesses = [(plain, tuple(rows.flatten(1).any(1).nonzero().flatten().tolist())) for plain, rows in layouts]
    return [(plain, rows) for plain, rows in guesses if 0 < len(rows) < length or (plain and length == 1)]
