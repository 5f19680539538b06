"""Diagnoses one step of any training loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.core.records import Cause
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.diagnosis import advice, findings
from lightning_nanguard.diagnosis.investigation import Investigation
from lightning_nanguard.diagnosis.repairs.repairer import Repairer
from lightning_nanguard.diagnosis.replay.mode import Deadline, Interruption, reason
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime import batches
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.rngs import Rngs
from lightning_nanguard.runtime.runner import StepRunner
from lightning_nanguard.runtime.state import TrainingState


class _PlainRunner(StepRunner):
    """For a function, in the precision that is in force when it is made."""

    def __init__(self, loss_fn: Callable[..., Any], model: nn.Module) -> None:
        device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
        super().__init__(TrainingState(model, device))
        self._loss_fn = loss_fn
        self.autocast_dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None

    def run(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> Any:
        output = self._loss_fn(*arguments[0])
        if not isinstance(output.get("loss") if hasattr(output, "get") else output, Tensor):
            raise TypeError(f"`loss_fn` should return the loss, or a dict with it, and not a {type(output).__name__}")
        return output


def explain(loss_fn: Callable[..., Any], model: nn.Module, *inputs: Any, debug: bool = False) -> Cause | None:
    """Find what makes ``loss_fn(*inputs)``, or its gradients, non-finite. It needs no Trainer.

    Call it before the update, and under the same ``torch.autocast`` as the step. It runs ``loss_fn`` many times, and
    leaves the model, its gradients and the RNGs as they were.

    Args:
        loss_fn: Runs the forward pass, and returns the loss or a dict with a ``"loss"``.
        model: The module whose weights ``loss_fn`` uses.
        inputs: The batch. The report calls the first ``batch[0]``.
        debug: Stop at the culprit.

    Returns:
        The cause, whose ``str`` is the report, or ``None`` if the loss, buffers and gradients are all finite.

    Raises:
        FloatingPointError: With ``debug``. The last frame of its traceback is the culprit line, with its locals.
    """
    replayer = Replayer(_PlainRunner(loss_fn, model), 1.0)
    step = MicroBatch(Position(0, 0, 0, 0), inputs, rng=Rngs(model, replayer.device).get())
    try:
        investigation = Investigation(replayer, step, Deadline(), rank=0)
        if (cause := investigation.run().value) is None:
            return None
        if debug:
            investigation.stop_at(cause)
        repairer = Repairer(_without_rows(step, cause.rows))
        cause = Investigation(replayer, step, Deadline(), 0, repairer=repairer).run().value or cause
    except Interruption as error:
        return findings.unknown("the step could not be replayed", reason(error))
    return replace(cause, advice=advice.without_a_trainer(cause))


def _without_rows(step: MicroBatch, guilty: Sequence[int] | None) -> list[MicroBatch]:
    """The good rows are the only healthy batch that there is to test a patch on."""
    rows = range(batches.length(step.batch) or 0)
    if not guilty or not (good := [row for row in rows if row not in guilty]):
        return []
    return [replace(step, kept=batches.with_rows(step.batch, [good[row % len(good)] for row in rows]))]
