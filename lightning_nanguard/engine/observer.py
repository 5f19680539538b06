"""Measures and logs a run that has no guard."""

import math
from collections.abc import Callable
from contextlib import suppress

from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.step_rules import as_measured
from lightning_nanguard.core.trouble import Reading
from lightning_nanguard.engine.monitor import Monitor
from lightning_nanguard.engine.step import Phase, Step
from lightning_nanguard.measure.meter import Meter
from lightning_nanguard.measure.state_check import StateCheck
from lightning_nanguard.runtime.loop import Loop


class Observer:
    """Lives for one fit. It never waits for the device: a step's numbers are read after the next backward pass."""

    def __init__(self, loop: Loop, history: RunHistory, gradients: bool, timeline: bool) -> None:
        """Without `gradients` it logs the loss scale."""
        self._loop, self._history, self._step = loop, history, Step()
        self._meter = Meter(loop)
        self._monitor = Monitor(loop, history, self._meter, None, not gradients, gradients, timeline)
        self._readings: list[Callable[[], Reading]] = []
        self._unread: tuple[int, list[Callable[[], Reading]]] = (0, [])
        self._state_check = StateCheck(loop.state, loop.ranks, loop.console) if timeline else None
        self._check_state(alone=True)  # It learns which Infs are masks.

    def begin_batch(self) -> None:
        self._step.phase = Phase.OPEN
        self._step.position = self._loop.position()

    def before_backward(self, loss: Tensor) -> None:
        if self._step.is_watched:  # A tuner runs the loop without the hooks for a batch.
            self._step.add_loss(loss)

    def after_backward(self) -> None:
        if self._step.is_watched:
            self._catch_up()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._step.is_watched:
            self._catch_up()
            loop = self._loop
            losses, weight = self._step.take_losses(loop.accumulation() if loop.runner.automatic else None)
            self._readings.append(self._meter.read_later(losses, optimizer, weight))

    def end_batch(self) -> None:
        if self._step.end_batch():
            self._catch_up()
            self._unread, self._readings, self._step = (self._loop.step_number(), self._readings), [], Step()
            if self._loop.state.device.type == "cpu":
                self._catch_up()

    def _catch_up(self) -> None:
        (number, readings), self._unread, step = self._unread, (0, []), Step()
        for read in readings:
            step.add(reading := read(), as_measured(reading))
        if step.reading is None:
            return
        self._monitor.count(number, step.reading, step.plan)
        if step.reading.weight_squares is not None:
            squares = zip(self._meter.weights.items(), step.reading.weight_squares, strict=False)
            bad = tuple(name for (name, weight), square in squares if math.isnan(square) and weight.requires_grad)
            self._history.health.note_state(number, bad)
        self._monitor.log(step.reading, step.plan)

    def _check_state(self, alone: bool) -> None:
        if (check := self._state_check) is not None:
            with self._loop.console.attempt("check the weights"):
                self._monitor.note_state(check.find_local() if alone else check.find())

    def finish(self, error: BaseException | None = None) -> None:
        """After an `error` the other ranks may not be here, and the device may have failed."""
        with suppress(Exception):
            if error is None or self._loop.ranks.size == 1:
                self._catch_up()
            self._check_state(alone=error is not None)
        self._monitor.flush("finished" if error is None else "failed", error)
