"""Carries a training step on to its skip after a non-finite value has made it raise."""

import math
import traceback
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.replay.sandbox import is_replaying
from lightning_nanguard.diagnosis.trace.errors import Tie, may_be_tied
from lightning_nanguard.engine.stages import Stages
from lightning_nanguard.engine.step import Phase
from lightning_nanguard.engine.trouble import TroubleHandler
from lightning_nanguard.recovery import scale
from lightning_nanguard.runtime import containers, tensors
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.patching import Wrapper
from lightning_nanguard.runtime.runner import loss_in

_CONTROL_FLOW = ("StopIteration", "MisconfigurationException", "_TunerExitException", "TrainingHaltedError")


def is_control_flow(error: Exception) -> bool:
    return any(is_a(error, name) for name in _CONTROL_FLOW)


class Errors:
    """Any exception that a replay does not tie to a non-finite value goes on its way unchanged."""

    def __init__(self, stages: Stages, handler: TroubleHandler) -> None:
        self._stages, self._handler, self._state = stages, handler, stages.loop.state
        self._automatic, self._is_alone = stages.loop.runner.automatic, stages.loop.ranks.size == 1
        self.can_run_again = True
        """Whether a rank whose step has raised owes the others all of that step's collectives, and no more."""

    def run(self, step: Wrapper, *arguments: Any) -> Any:
        """Call the step. If a non-finite value makes it raise, return an output that is all NaN."""
        try:
            return step(*arguments)
        except Exception as error:
            if (tie := self._catch(error, in_backward=False)) is None:
                raise
        return self._stand_in(tie) if self._is_alone else self._run_again(tie, step, arguments)

    @torch.compiler.disable
    def caught_in_backward(self, error: Exception) -> bool:
        """A manual step's exception is caught further out, since the rest of it must not run."""
        return self._automatic and self._catch(error, in_backward=True) is not None

    @torch.compiler.disable
    def caught_in_hook(self, error: Exception) -> bool:
        """One that reads non-finite gradients may raise, as `add_histogram` does. A bug will show at a healthy step."""
        config, console = self._stages.config, self._stages.loop.console
        if not (self._is_alone and config.intervenes and config.catch_errors and may_be_tied(error)):
            return False
        gradients = {name: weight.grad for name, weight in self._state.weights().items() if weight.grad is not None}
        if is_control_flow(error) or not tensors.find_nonfinite(gradients):
            return False
        console.warn_once("hook", f"a hook raised on non-finite gradients ({wording.error_summary(error)}).")
        return True

    @torch.compiler.disable
    def _catch(self, error: Exception, in_backward: bool) -> Tie | None:
        config, step = self._stages.config, self._stages.step
        if is_replaying() or not (step.in_batch and step.micro_batches) or is_control_flow(error):
            return None
        if (tie := self._stages.diagnoser.trials.tie(error, step.micro_batches[-1])) is None:
            return None
        is_too_late = in_backward or tie.has_communicated or step.micro_batches[-1].iterated or not self.can_run_again
        if not (config.intervenes and config.catch_errors):
            why = "`catch_errors` is off" if config.intervenes else '`action` is "warn"'
        elif is_too_late and not self._is_alone:
            why = "the ranks have gone too far into the step to skip it together"
        else:
            step.error = error
            step.add_loss(torch.tensor(math.nan, dtype=torch.float32, device="cpu"))
            if self._is_alone and not self._automatic:  # No optimizer will ask to step.
                step.phase = Phase.JUDGED
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
            self._state.after_error()
            return tie
        self._handler.report_and_let_go(error, why)
        return None

    @torch.compiler.disable
    def _stand_in(self, tie: Tie) -> Any:
        """An output of the usual form for the code that follows. It is all NaN, and its gradients are 0."""
        state, old = self._state, loss_in(tie.output)
        if not self._automatic:
            if state.scaler is not None:
                scale.end_skipped_step(state.scaler, state.optimizers[0], lower=False)
            return containers.map_tensors(tie.output, unknown)
        weights = [weight for weight in state.model.parameters() if weight.requires_grad and tensors.is_plain(weight)]
        loss = torch.full((), math.nan, device=state.device, requires_grad=True)
        loss = sum((0 * weight.sum().to(loss) for weight in weights), loss.clone())
        return loss if old is None else containers.map_tensors(tie.output, lambda t: loss if t is old else unknown(t))

    @torch.compiler.disable
    def _run_again(self, tie: Tie, step: Wrapper, arguments: tuple[Any, ...]) -> Any:
        """The other ranks go on with the step, so this one has to as well. All of them then skip it."""
        return tie.run(step, self._stages.step.micro_batches[-1], *arguments[1:])


def unknown(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, math.nan) if tensors.is_plain(tensor) else tensor.detach()
