"""Looks for non-finite values in the state that training carries from step to step."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from lightning_nanguard.core.console import Console
from lightning_nanguard.core.trouble import NonFiniteState
from lightning_nanguard.runtime import containers, internals, tensors
from lightning_nanguard.runtime.optimizers import is_scheduled
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import TrainingState, named_modules

_LOOKING = ("look into the optimizer", "Its state goes unchecked.")


class StateCheck:
    """Checks weights, buffers, optimizer state and weight averages.

    Inf in a buffer is a mask or a best-so-far, since a step that puts it there is undone, and NaN that a buffer holds
    from the start is a placeholder. A normalization layer's statistics are neither. Inf that a weight or an optimizer's
    setting holds from the start is a mask or a limit. What is not finite in an optimizer's plain data, scalars or
    modules before or right after its first update is a placeholder too, unless it is a setting that schedulers change.
    So is Inf in its other tensors, but for running averages and sums. A frozen weight with NaN from the start may hold
    packed codes, as under QLoRA. If it is really broken, the first step fails and its trace says so.
    """

    def __init__(self, state: TrainingState, ranks: Ranks, console: Console) -> None:
        self._state, self._ranks, self._console = state, ranks, console
        self._seen: set[str] = set()
        self._may_hold_inf: set[str] = set()
        self._may_hold_nan: set[str] = set()
        self._placeholders: set[str] = set()
        self._infs_in_weights: dict[str, int] = {}

    def find(self, strict: bool = False) -> NonFiniteState | None:
        """What is not finite on any rank. All ranks call this together. `strict` excuses no trainable weight."""
        mine = self.find_local(strict)
        if not self._ranks.any(mine is not None):
            return None
        found = {rank: state for rank, state in enumerate(self._ranks.gather(mine)) if state is not None}

        def union(kind: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for state in found.values() for name in getattr(state, kind)))

        return NonFiniteState(union("weights"), union("buffers"), union("optimizer"), union("averages"), tuple(found))

    def find_local(self, strict: bool = False) -> NonFiniteState | None:
        weights, buffers = self._state.weights(), self._state.buffers()
        held, numbers = self._optimizer_state(weights)
        held |= self._optimizer_modules()
        kinds = (weights, buffers, held, self._state.averages())
        bad = self._scan({(kind, name): tensor for kind, named in enumerate(kinds) for name, tensor in named.items()})
        bad_weights, bad_buffers, optimizer, averages = ([name for k, name in bad if k == kind] for kind in range(4))
        bad_weights = [name for name in bad_weights if not self._is_mask(name, weights[name], strict)]
        bad_buffers = [name for name in bad_buffers if not self._is_placeholder(name, buffers[name])]
        optimizer = [name for name in optimizer if name not in self._may_hold_inf or tensors.has_nan(held[name])]
        optimizer += [name for name, value in numbers.items() if not self._is_usual(name, value)]
        optimizer = [name for name in optimizer if name not in self._placeholders]
        self._seen.update(weights, buffers, numbers)
        # Averaging a mask's -inf gives NaN, which is the averaging callback's own affair.
        excused = tuple(f".{name}" for name in (*self._may_hold_inf, *self._may_hold_nan, *self._infs_in_weights))
        averages = [name for name in averages if not name.endswith(excused)]
        state = NonFiniteState(tuple(bad_weights), tuple(bad_buffers), tuple(optimizer), tuple(averages))
        return state if state.names else None

    def _scan(self, everything: dict[tuple[int, str], Tensor]) -> list[tuple[int, str]]:
        try:
            return tensors.find_nonfinite(everything)
        except Exception:
            bad = []
            for key, tensor in everything.items():
                with self._console.attempt(f"read a {type(tensor).__name__}", f"`{key[1]}` and its like go unchecked."):
                    bad += tensors.find_nonfinite({key: tensor})
            return bad

    def _is_mask(self, name: str, weight: Tensor, strict: bool) -> bool:
        if not weight.requires_grad and name not in self._seen and tensors.has_nan(weight):
            self._may_hold_nan.add(name)
        if name in self._may_hold_nan and not weight.requires_grad:
            return True
        if tensors.has_nan(weight) or (strict and weight.requires_grad):
            return False
        ((count, _),) = tensors.count_nonfinite([weight])
        if name not in self._seen and not (self._seen and weight.requires_grad):  # Or it has had updates by now.
            self._infs_in_weights[name] = count
        return name in self._infs_in_weights and (count <= self._infs_in_weights[name] or not weight.requires_grad)

    def _is_placeholder(self, name: str, buffer: Tensor) -> bool:
        if name in self._may_hold_nan:
            return True
        holds_nan, is_new = tensors.has_nan(buffer), name not in self._seen
        if name not in self._may_hold_inf:
            owner = dict(named_modules(self._state.model))[name.rpartition(".")[0]]
            if internals.is_normalization(owner) and (holds_nan or not is_new):
                return False
        if holds_nan and not is_new:
            return False
        self._may_hold_inf.add(name)
        if holds_nan:
            self._may_hold_nan.add(name)
        return True

    def note_placeholders(self) -> None:
        weights = self._state.weights()
        held, numbers = self._optimizer_state(weights, leave_out=_holds_no_placeholder)
        any_value = {name: tensor for name, tensor in held.items() if tensor.numel() == 1} | self._optimizer_modules()
        only_inf = {name: tensor for name, tensor in self._optimizer_state(weights)[0].items() if not _is_running(name)}
        for _, name in self._scan({(0, name): tensor for name, tensor in (only_inf | any_value).items()}):
            (self._placeholders if name in any_value else self._may_hold_inf).add(name)
        self._placeholders.update(name for name, value in numbers.items() if math.isnan(value))

    def _is_usual(self, name: str, value: float) -> bool:
        if name not in self._seen and math.isinf(value):
            self._may_hold_inf.add(name)
        return math.isfinite(value) or (math.isinf(value) and name in self._may_hold_inf)

    def _optimizer_modules(self) -> dict[str, Tensor]:
        with self._console.attempt(*_LOOKING):
            return self._state.optimizer_modules()
        return {}

    def _optimizer_state(
        self, weights: dict[str, Tensor], leave_out: Callable[[Any], bool] = lambda key: False
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """Its tensors, and the largest magnitude in each of its floats, NumPy arrays and lists of numbers."""
        names = {id(weight): name for name, weight in weights.items()}
        found: dict[str, Any] = {}
        with self._console.attempt(*_LOOKING):
            for label, table in self._state.tables().items():
                for key, entry in table.state().items():
                    if leave_out(key):
                        continue
                    root = label + (key if table.kind == "attributes" else f"[{names.get(id(key), key)!r:.200}]")
                    found |= containers.named_leaves(entry, root, lambda leaf: id(leaf) not in names)
        held = {name: value for name, value in found.items() if isinstance(value, Tensor)}
        floats = {name: _floats_in(value) for name, value in found.items() if name not in held}
        return held, {name: float(np.abs(each).max()) for name, each in floats.items() if each.size}


def _is_running(name: str) -> bool:
    """Whether what follows the weight's name is that of a running average or sum, as in `['bias']['exp_avg_sq']`."""
    return bool(re.search("avg|exp|mom|sq|sum|var|acc", name.partition("]")[2] or name))


def _holds_no_placeholder(key: Any) -> bool:
    """A scalar weight's moments are scalars too."""
    return key.numel() == 1 if isinstance(key, Tensor) else is_scheduled(key)


def _floats_in(leaf: Any) -> np.ndarray:
    if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind in "fc":
        return np.asarray(leaf)
    items = leaf if isinstance(leaf, list | tuple) else [leaf]
    return np.array([item for item in items if isinstance(item, float)])
