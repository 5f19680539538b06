"""What a validation, test or predict step gives: its output and the values that it logs."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_nanguard.runtime import containers, internals, tensors


def of_output(output: Any, batch: Any) -> dict[str, Tensor]:
    """Fields of the batch that are only handed on, such as labels with gaps, are no results."""
    given = set(map(_memory, containers.tensors_in(batch))) - {None}
    named = containers.named_tensors(output, "output")
    return {f"`{name}`": tensor for name, tensor in named.items() if _memory(tensor) not in given}


def _memory(tensor: Tensor) -> int | None:
    return internals.storage_id(tensor) if tensors.is_plain(tensor) else None


def of_logged(name: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, Metric):  # Inf in its state is where a minimum or a maximum starts.
        states = {key: state for key, state in value.metric_state.items() if isinstance(state, Tensor)}
        return {
            f"the state `{key}` of the metric `{name}`": state.nan_to_num(math.nan, 0, 0)
            for key, state in states.items()
            if tensors.is_plain(state)
        }
    value = torch.tensor(value, dtype=torch.float64, device="cpu") if isinstance(value, float) else value
    return {f"the logged `{name}`": value} if isinstance(value, Tensor) else {}


def find_bad(results: Mapping[str, Tensor]) -> list[str]:
    """Those whose maximum is not finite, with one wait. So some -inf among finite values passes, as a mask."""
    numbers = {name: tensors.values(tensor) for name, tensor in results.items() if tensors.is_float(tensor)}
    flags = {name: each.amax().isfinite() for name, each in numbers.items() if each.numel()}
    return [name for name, finite in zip(flags, tensors.to_numbers(list(flags.values())), strict=True) if not finite]


def is_metric_state(name: str) -> bool:
    return name.startswith("the state")
