"""Answers the questions that the first table asks about a step that looks wrong."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from torch.optim import Optimizer

from lightning_nanguard.core.trouble import Gradient, Reading
from lightning_nanguard.diagnosis.diagnoser import Diagnoser
from lightning_nanguard.diagnosis.replay.sandbox import isolated
from lightning_nanguard.measure import outliers
from lightning_nanguard.runtime import optimizers, tensors
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.rngs import Rngs
from lightning_nanguard.step import Step

_STATISTIC_SIZE = 10_000


@dataclass(slots=True)
class StepProbes:
    """Implements `core.step_rules.Probes`. All ranks call each method together."""

    loop: Loop
    diagnoser: Diagnoser
    step: Step
    reading: Reading
    optimizer: Optimizer
    optimizer_limit: float
    clip: Callable[[], None] | None
    """The clipping that is still to come, if any is."""

    @property
    def scaler_can_skip(self) -> bool:
        return optimizers.can_skip_itself(self.optimizer)

    def fails_at(self, scale: float) -> bool | None:
        return self.diagnoser.fails_at(self.step.micro_batches, scale)

    def clipped(self) -> Gradient:
        if self.clip is not None and (most := self.loop.clips_to_norm) is not None:
            return Gradient(math.nan if self.reading.gradients else min(self.reading.grad_norm, most))
        if self.clip is None and self.reading.gradients:
            return Gradient(math.nan)
        mine = (0.0, math.nan if self.reading.gradients else 0.0)
        with self.loop.console.attempt("measure a gradient"):
            mine = outliers.peak_and_norm(self.optimizer) if self.clip is None else self._try_clipping(self.clip)
        return outliers.of_all_ranks(mine, self.reading.unit, self.optimizer, self.loop.ranks)

    def _try_clipping(self, clip: Callable[[], None]) -> tuple[float, float]:
        """Clip, measure and take it back, since a hook that keeps a running norm must not see a skipped step."""
        state, weights = self.loop.state, optimizers.parameters_of(self.optimizer)
        saved = [(weight, weight.grad, weight.grad.clone()) for weight in weights if weight.grad is not None]
        try:
            holders = [self.optimizer, *self.loop.state.callbacks().values()]
            with suppress(Exception), isolated(state, Rngs(state.model, state.device), holders) as contents:
                for tensor in contents.tensors.values():
                    if tensor.numel() <= _STATISTIC_SIZE:
                        contents.before_write(tensor)
                for weight, gradient, _ in saved:
                    weight.grad = gradient
                with self.loop.runner.detached(self.loop.position):
                    clip()
                return outliers.peak_and_norm(self.optimizer)
        finally:
            for _, gradient, values in saved:
                tensors.overwrite(gradient, values)
        return outliers.peak_and_norm(self.optimizer)  # It raised, as `error_if_nonfinite` does.
