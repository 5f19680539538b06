"""Notices a buffer that was finite when the step began and no longer is."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nanguard.measure.scan import Scan, Squares
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.step_state import Entries, StepState


def _badness(squares: Any) -> Any:
    """0 for finite, 1 for Inf and 2 for NaN, from an array or a tensor."""
    return (squares == np.inf) * 1 + (squares != squares) * 2


class BufferCheck:
    """Compares each buffer's norm with its last one, so that a mask full of -inf raises no suspicion."""

    def __init__(self, step_state: StepState, device: torch.device) -> None:
        self._state = step_state
        self._device = device
        self._planned_for: object = None

    def __bool__(self) -> bool:
        return bool(self._state.slots)

    def _plan(self) -> None:
        self._planned_for = self._state.slots
        slots = [(table, key) for _, table, key in self._state.slots]
        self._watched = Entries(
            [(table, key) for table, key in slots if table[key] is None or tensors.is_float(table[key])]
        )
        unset = torch.zeros(1, device=self._device)
        self._scan = Scan([unset if each is None else each for each in self._watched.present()], self._device)
        self._set_usual(np.zeros(len(self._watched.slots), dtype=np.int64))

    def _set_usual(self, usual: np.ndarray) -> None:
        self._usual = usual
        self._all_finite = not usual.any()
        self._usual_on_device = torch.as_tensor(usual, device=self._device)

    def scan(self) -> Squares:
        if self._planned_for is not self._state.slots:
            self._plan()
        return self._scan(self._watched.present())

    def got_worse(self, squares: list[float]) -> bool:
        return not math.isfinite(sum(squares)) and bool((_badness(np.array(squares)) > self._usual).any())

    def got_worse_on_device(self, squares: Squares) -> Tensor:
        worse: Tensor = _badness(torch.as_tensor(squares, device=self._device)) > self._usual_on_device
        return worse.any()

    def accept(self, squares: list[float]) -> None:
        """Take the buffers of a step that was no fault as the ones to compare with."""
        if self._all_finite and math.isfinite(sum(squares)):
            return
        if ((badness := _badness(np.array(squares))) != self._usual).any():
            self._set_usual(badness)

    def turned_nonfinite(self) -> list[str]:
        slots = {name: (position, table.get(key)) for position, (name, table, key) in enumerate(self._state.slots)}
        bad = tensors.find_nonfinite({name: buffer for name, (_, buffer) in slots.items() if buffer is not None})
        return [name for name in bad if _was_spoiled(slots[name][1], self._state.buffers.saved(slots[name][0]))]


def _was_spoiled(buffer: Any, before: Tensor | None) -> bool:
    if before is None or before.shape != buffer.shape:  # The step built it, so Inf in it is a mask.
        return tensors.has_nan(buffer)
    return not tensors.find_nonfinite({"": before})
