"""Measuring a step and logging it: all that the monitors do, and the first half of what the guard does."""

import math
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core import wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import Ledger
from lightning_nanguard.core.records import Reading, Verdict
from lightning_nanguard.integration.loggers import Loggers
from lightning_nanguard.measure.buffers import Buffers
from lightning_nanguard.measure.meter import Meter
from lightning_nanguard.measure.rates import RecentRate
from lightning_nanguard.reporting.scalars import Scalars
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime import compat, shadow
from lightning_nanguard.runtime.ranks import Ranks

_RATE_WINDOW = 100


class Watch:
    """Lives for one fit. A step is a batch that ends in an optimizer step, or in several."""

    def __init__(
        self,
        trainer: Trainer,
        ledger: Ledger,
        *,
        scale: bool = True,
        gradients: bool = True,
        timeline: bool = True,
        scan_early: bool = True,
        buffers: Buffers | None = None,
    ) -> None:
        self._trainer = trainer
        self._logs_scale = scale
        self.ledger = ledger
        self.ranks = Ranks(trainer)
        self.console = Console(trainer.is_global_zero)
        self.loggers = Loggers(trainer, self.console)
        self.meter = Meter(trainer, self.ranks, buffers, scan_early)
        self.reading: Reading | None = None
        """The worst of the current step's readings."""
        self.lr_factor: float | None = None
        self.step = compat.logger_step(trainer)
        self._scalars = Scalars(self.loggers, scale, gradients, ledger.nonfinite_tags)
        self._last: Reading | None = None
        self._skip_rate = RecentRate(_RATE_WINDOW)
        self._rated = 0
        self._weights: object = None

        self.fit_id = self.ranks.broadcast(uuid.uuid4().hex[:12])
        self.timeline = None
        if timeline and self.loggers.boards:
            self.timeline = Timeline(Records(self.loggers, self.fit_id, ledger.lineage, self.step))
        ledger.lineage.append(self.fit_id)

        self.installed = ExitStack()
        """Closing it removes what was put in place for this fit."""
        if self.meter.scaler is not None:
            self.installed.enter_context(shadow.wrapped(trainer.strategy, "pre_backward", self._take_unscaled_loss))

    @torch.compiler.disable
    def _take_unscaled_loss(self, original: Callable[[Tensor], None], loss: Tensor) -> None:
        """`on_before_backward` gets the loss times the scale, which can overflow, or be 0 when the scale is."""
        self.meter.take_loss(loss)
        original(loss)

    def before_backward(self, loss: Tensor) -> None:
        if self.meter.scaler is None:
            self.meter.take_loss(loss)

    def read(self, optimizer: Optimizer | None) -> Reading:
        """Measure, and fold the result into the step's `reading`."""
        reading = self.meter.read(optimizer)
        if optimizer is not None or reading.verdict is Verdict.FAULT:
            self.reading = reading if self.reading is None else _merge(self.reading, reading)
        return reading

    def count(self, reading: Reading, skipped: bool) -> None:
        ledger = self.ledger
        self.reading = None
        self.step = compat.logger_step(self._trainer)
        ledger.steps += 1
        ledger.recent_skips.append(skipped)
        if len(ledger.recent_skips) >= 4 * _RATE_WINDOW:
            del ledger.recent_skips[:-_RATE_WINDOW]
        if skipped:
            ledger.skipped_steps += 1
        elif reading.verdict is not Verdict.IDLE:
            ledger.applied += 1
        if reading.verdict is Verdict.FAULT:
            ledger.faults += 1
        elif reading.verdict is Verdict.OVERFLOW:
            ledger.overflows += 1
            if self._logs_scale and ledger.is_news("overflow"):
                self.console.say(self._explain_overflow(reading))

    def _explain_overflow(self, reading: Reading) -> str:
        assert reading.scale is not None
        loss, scale, product = map(wording.number, (reading.loss, reading.scale, reading.loss * reading.scale))
        return (
            f"NanGuard: the AMP scaler skipped step {self.step:,}. This is normal, and no bug in your model.\n"
            f"  The loss, {loss}, is finite. To keep small gradients from vanishing in fp16, the scaler multiplies it"
            f" by a\n  loss scale before backward: {loss} x {scale} = {product}. At that size a gradient passed fp16's"
            " limit of 65,504,\n  so the scaler drops the step and lowers the scale. It tries higher ones later, so"
            " expect this now and then.\n  Further overflows are only counted, in nanguard/overflows."
        )

    def report(self, reading: Reading) -> None:
        """Log the step that was just counted."""
        try:
            self._report(reading)
        except Exception as error:
            self.console.failed("log a step", error)

    def _report(self, reading: Reading) -> None:
        step, last, self._last = self.step, self._last, reading
        if self.meter.weights is not self._weights:
            self._set_parameters()
        every = self._trainer.log_every_n_steps  # type: ignore[attr-defined]
        unusual = reading.verdict > Verdict.HEALTHY or reading.scale != (last and last.scale)
        if every and (unusual or (step + 1) % every == 0):
            self.write_scalars()
        if self.timeline:
            self.timeline.add(step, reading)
            if self.timeline.is_due(step):
                self.flush()

    def _set_parameters(self) -> None:
        if self._weights is not None:
            self.flush()
        self._weights = weights = self.meter.weights
        self._scalars.set_parameters(list(weights))
        if self.timeline:
            self.timeline.set_parameters(list(weights))

    def write_scalars(self) -> None:
        ledger = self.ledger
        if not self.loggers or self._last is None:
            return
        if unrated := min(ledger.steps - self._rated, len(ledger.recent_skips)):
            self._skip_rate.update(torch.from_numpy(np.array(ledger.recent_skips[-unrated:])))
            self._rated = ledger.steps
        totals = {
            "skip_rate": self._skip_rate.compute().item(),
            "skipped_steps": ledger.skipped_steps,
            "overflows": ledger.overflows,
            "faults": ledger.faults,
        }
        if self.lr_factor is not None:
            totals |= {"rollbacks": ledger.rollbacks, "lr_factor": self.lr_factor}
        self._scalars.write(self.step, self._last, totals)

    def flush(self, status: str = "running") -> None:
        if self.timeline:
            with self.console.attempt("write the NanGuard tab's data"):
                self.timeline.flush(status=status, totals=vars(self.ledger.stats))


def _merge(first: Reading, second: Reading) -> Reading:
    """One reading for a batch with several optimizer steps: the first of the worst, with the gradients of both."""
    worst = second if second.verdict > first.verdict else first
    if len(first.squares) == len(second.squares):
        pairs = zip(first.squares, second.squares, strict=True)
        squares = [max(one / first.unit**2, other / second.unit**2) for one, other in pairs]
        return replace(
            worst,
            grad_norm=math.nan if first.gradients or second.gradients else math.sqrt(sum(squares)),
            squares=squares,
            unit=1.0,
            weight_squares=first.weight_squares,
            gradients=second.gradients | first.gradients,
        )
    return replace(worst, squares=second.squares, weight_squares=second.weight_squares, gradients=second.gradients)
