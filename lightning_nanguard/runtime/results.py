"""What a validation, test or predict step gives: its output and the values that it logs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_nanguard.runtime import containers, internals, tensors


def of_output(output: Any, batch: Sequence[Tensor]) -> dict[str, Tensor]:
    """`batch` holds the tensors that the step got. Those that it only hands on, such as labels, are no results."""
    with internals.unseen_by_modes():
        given = set(map(_memory, batch)) - {None}
        leaves = containers.named_leaves(output, "output", lambda leaf: leaf is not None)
        found = {f"`{name}`": _as_tensor(leaf) for name, leaf in leaves.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None and _memory(tensor) not in given}


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, np.ndarray) and value.dtype in (np.float16, np.float32, np.float64):
        return torch.from_numpy(np.require(value, requirements=["C", "W"]))
    numbers = value if isinstance(value, list | tuple) else [value]
    if numbers and all(isinstance(number, float | np.floating) for number in numbers):
        return torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return value if isinstance(value, Tensor) else None


def _memory(tensor: Tensor) -> int | None:
    return tensor.untyped_storage().data_ptr() if tensors.is_plain(tensor) else None


def of_logged(name: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, Metric):  # Inf in its state is where a minimum or a maximum starts.
        states = {key: state for key, state in value.metric_state.items() if isinstance(state, Tensor)}
        return {
            f"the state `{key}` of the metric `{name}`": state.nan_to_num(math.nan, 0, 0)
            for key, state in states.items()
            if tensors.is_plain(state)
        }
    with internals.unseen_by_modes():
        return {} if (tensor := _as_tensor(value)) is None else {f"the logged `{name}`": tensor}


def find_bad(results: Mapping[str, Tensor]) -> list[str]:
    """Those whose maximum is not finite, with one wait. So some -inf among finite values passes, as a mask."""
    numbers = {name: tensors.values(tensor) for name, tensor in results.items() if tensors.is_float(tensor)}
    flags = {name: each.amax().isfinite() for name, each in numbers.items() if each.numel()}
    return [name for name, finite in zip(flags, tensors.to_numbers(list(flags.values())), strict=True) if not finite]


def is_metric_state(name: str) -> bool:
    return name.startswith("the state")
