"""Answers the questions that the first table asks about a step that looks wrong."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_nanguard.core.trouble import Gradient, Reading
from lightning_nanguard.diagnosis.replay.sandbox import isolated
from lightning_nanguard.engine.stages import Stages
from lightning_nanguard.measure import outliers
from lightning_nanguard.runtime import optimizers, tensors

_STATISTIC_SIZE = 10_000


class Clipping(NamedTuple):
    """What a loop does to the gradients after they have been read."""

    apply: Callable[[], Any]
    max_norm: float | None = None
    """If it is the plain clipping by norm."""
    may_spoil: bool = False
    """Whether it is the user's own code, which may make NaN out of finite gradients."""


class StepProbes(NamedTuple):
    """Implements `core.step_rules.Probes`. All ranks call each method together."""

    stages: Stages
    reading: Reading
    optimizer: Optimizer
    optimizer_limit: float
    clipping: Clipping | None

    @property
    def scaler_can_skip(self) -> bool:
        return optimizers.can_skip_itself(self.optimizer)

    def fails_at(self, scale: float) -> bool | None:
        return self.stages.diagnoser.trials.fails_at(self.stages.step.micro_batches, scale)

    def clipped(self) -> Gradient:
        clipping, loop, is_finite = self.clipping, self.stages.loop, not self.reading.gradients
        if clipping is not None and clipping.max_norm is not None:
            return Gradient(min(self.reading.grad_norm, clipping.max_norm) if is_finite else math.nan)
        if clipping is None and not is_finite:
            return Gradient(math.nan)
        mine = (0.0, 0.0 if is_finite else math.nan)
        with loop.console.attempt("measure a gradient"):
            mine = self._try_clipping(clipping.apply) if clipping else outliers.peak_and_norm(self.optimizer)
        return outliers.of_all_ranks(mine, self.reading.unit, self.optimizer, loop.ranks)

    def _try_clipping(self, clip: Callable[[], None]) -> tuple[float, float]:
        """Clip, measure and take it back, since a hook that keeps a running norm must not see a skipped step."""
        loop = self.stages.loop
        state, weights = loop.state, optimizers.parameters_of(self.optimizer)
        saved = [(weight, weight.grad, weight.grad.clone()) for weight in weights if weight.grad is not None]
        try:
            holders = [self.optimizer, *state.callbacks().values()]
            with suppress(Exception), isolated(state, holders) as contents:
                for tensor in contents.tensors.values():
                    if tensor.numel() <= _STATISTIC_SIZE:
                        contents.before_write(tensor)
                for weight, gradient, _ in saved:
                    weight.grad = gradient
                with loop.runner.detached(loop.position()):
                    clip()
                return outliers.peak_and_norm(self.optimizer)
        finally:
            for _, gradient, values in saved:
                tensors.overwrite(gradient, values)
        return outliers.peak_and_norm(self.optimizer)  # It raised, as `error_if_nonfinite` does.
