"""Carries a training step on to its skip after a non-finite value has made it raise."""

import math
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanguard.diagnosis.replay.sandbox import is_replaying
from lightning_nanguard.diagnosis.trace.errors import Tie, WithoutNonFinite
from lightning_nanguard.guard import Guard
from lightning_nanguard.integration import internals
from lightning_nanguard.integration.patches import Wrapper, around_compiled_code
from lightning_nanguard.recovery import scale
from lightning_nanguard.runtime import containers, tensors
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.state import TrainingState

_CONTROL_FLOW = ("StopIteration", "MisconfigurationException", "_TunerExitException", "TrainingHaltedError")


def is_control_flow(error: Exception) -> bool:
    return any(is_a(error, name) for name in _CONTROL_FLOW)


class Errors:
    """Any exception that a replay does not tie to a non-finite value goes on its way unchanged."""

    def __init__(self, trainer: Trainer, guard: Guard, state: TrainingState) -> None:
        self._guard, self._state = guard, state
        self._module, self._is_alone = trainer.lightning_module, trainer.world_size == 1

    @around_compiled_code
    def training_step(self, original: Wrapper, *arguments: Any) -> Any:
        try:
            return original(*arguments)
        except Exception as error:
            if (tie := self._catch(error, in_backward=False)) is None:
                raise
        return self._stand_in(tie) if self._is_alone else self._run_again(tie, original, arguments)

    @torch.compiler.disable
    def caught_in_backward(self, error: Exception) -> bool:
        """A manual step's exception is caught further out, since the rest of it must not run."""
        return self._module.automatic_optimization and self._catch(error, in_backward=True) is not None

    @torch.compiler.disable
    def _catch(self, error: Exception, in_backward: bool) -> Tie | None:
        guard = self._guard
        if is_replaying() or not guard.step.in_batch or is_control_flow(error) or (tie := guard.tie(error)) is None:
            return None
        if not (guard.config.intervenes and guard.config.catch_errors):
            why = "`catch_errors` is off" if guard.config.intervenes else '`action` is "warn"'
        elif not self._is_alone and (in_backward or tie.has_communicated or guard.step.micro_batches[-1].iterated):
            why = "the ranks have gone too far into the step to skip it together"
        else:
            guard.catch(error, ends_step=self._is_alone and not self._module.automatic_optimization)
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
            return tie
        guard.handler.report_and_let_go(error, why)
        return None

    @torch.compiler.disable
    def _stand_in(self, tie: Tie) -> Any:
        """An output of the usual form for the hooks that follow. It is all NaN, and its gradients are 0."""
        output = containers.map_tensors(tie.output, unknown)
        if not self._module.automatic_optimization:
            internals.untoggle(self._module)
            if self._state.scaler is not None:
                scale.end_skipped_step(self._state.scaler, self._state.optimizers[0], lower=False)
            return output
        weights = [weight for weight in self._module.parameters() if weight.requires_grad and tensors.is_plain(weight)]
        loss = torch.full((), math.nan, device=self._module.device, requires_grad=True)
        loss = sum((0 * weight.sum().to(loss) for weight in weights), loss.clone())
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    @torch.compiler.disable
    def _run_again(self, tie: Tie, original: Wrapper, arguments: tuple[Any, ...]) -> Any:
        """The other ranks go on with the step, so this one has to as well. All of them then skip it."""
        internals.untoggle(self._module)
        fresh = containers.map_tensors((tie.other or self._guard.step.micro_batches[-1]).batch, tensors.fresh_copy)
        with torch.compiler.set_stance("force_eager"), WithoutNonFinite(tie.fill):
            return original(fresh, *arguments[1:])


def unknown(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, math.nan) if tensors.is_plain(tensor) else tensor.detach()
