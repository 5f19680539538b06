"""What a validation, test or predict step gives: its output and the values that it logs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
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


def _of_metric(name: str, metric: Metric) -> dict[str, Tensor]:
    """Inf is no fault in a state that starts from it, as a minimum or a maximum does."""
    latest = {key: state[-1] if type(state) is list and state else state for key, state in metric.metric_state.items()}
    states = {key: state for key, state in latest.items() if isinstance(state, Tensor)}
    bounds = internals.states_that_start_infinite(metric)
    return {
        f"the state `{key}` of the metric `{name}`": state.nan_to_num(math.nan, 0, 0) if key in bounds else state
        for key, state in states.items()
        if tensors.is_plain(state)
    }


def metrics_of(model: nn.Module) -> dict[str, Metric]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Metric)}


def of_state(model: nn.Module, metrics: Mapping[str, Metric]) -> dict[str, Tensor]:
    """What the steps gather for the end of the loop: in metrics, and as losses in a list."""
    found = {name: state for each in metrics.items() for name, state in _of_metric(*each).items()}
    for name, items in vars(model).items():
        if type(items) is list and items and isinstance(items[-1], Tensor) and not items[-1].dim():
            found[f"the state that the list `{name}` gathers"] = items[-1]
    return found


def of_logged(name: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, Metric):
        return _of_metric(name, value)
    with internals.unseen_by_modes():
        return {} if (tensor := _as_tensor(value)) is None else {f"the logged `{name}`": tensor}


def find_bad(results: Mapping[str, Tensor]) -> list[str]:
    """Those whose maximum is not finite, with one wait. So some -inf among finite values passes, as a mask."""
    numbers = {name: tensors.values(tensor) for name, tensor in results.items() if tensors.is_float(tensor)}
    flags = {name: each.amax().isfinite() for name, each in numbers.items() if each.numel()}
    return [name for name, finite in zip(flags, tensors.to_numbers(list(flags.values())), strict=True) if not finite]


def is_state(name: str) -> bool:
    return name.startswith("the state")


def is_averaged(name: str) -> bool:
    """Whether it is a logged value or a metric's state, and so can be taken out of the loop's result."""
    return name.startswith(("the logged", "the state `"))
