"""Diagnoses one step of any training loop."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from lightning_nanguard.adapters.plain.runner import SPREAD, WORDS, FunctionRunner
from lightning_nanguard.core.records import Cause
from lightning_nanguard.core.trouble import NonFiniteState, Position
from lightning_nanguard.diagnosis import advice, findings
from lightning_nanguard.diagnosis.investigation import Investigation
from lightning_nanguard.diagnosis.repairs.repairer import Repairer
from lightning_nanguard.diagnosis.replay.mode import Interruption, reason
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime import batches, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.state import TrainingState


def explain(loss_fn: Callable[..., Any], model: nn.Module, *inputs: Any, debug: bool = False) -> Cause | None:
    """Find what makes ``loss_fn(*inputs)``, or its gradients, non-finite.

    Call it before the update, and under the same ``torch.autocast`` as the step. It runs ``loss_fn`` many times, and
    leaves the model, its gradients and the RNGs as they were.

    Args:
        loss_fn: Runs the forward pass, and returns the loss, a tuple that begins with it or a dict with a ``"loss"``.
        model: The module whose weights ``loss_fn`` uses.
        inputs: The batch. The report calls the first ``batch[0]``.
        debug: Stop at the culprit.

    Returns:
        The cause, whose ``str`` is the report, or ``None`` if the loss, gradients and state are all finite.

    Raises:
        FloatingPointError: With ``debug``. The last frame of its traceback is the culprit line, with its locals.
    """
    replayer = Replayer(FunctionRunner(model, loss_fn))
    step = MicroBatch(Position(0, 0, 0, 0), inputs, (SPREAD,), rng=replayer.state.rngs().get())
    try:
        investigation = Investigation(replayer, step)
        if (cause := investigation.run()) is None:
            return _nan_state(replayer.state)
        if debug:
            investigation.stop_at(cause)
        cause = Investigation(replayer, step, repairer=Repairer(_without_rows(step, cause.rows))).run() or cause
    except Interruption as error:
        return findings.unknown("the step could not be replayed", reason(error))
    cause = advice.reworded(cause, WORDS)
    return replace(cause, advice="Make the change above. `cause.patch` holds it as a diff.") if cause.patch else cause


def _nan_state(state: TrainingState) -> Cause | None:
    """Running statistics do not reach a training step's loss. An Inf may be a mask."""
    named = state.weights() | state.buffers()
    bad = tuple(name for name in tensors.find_nonfinite(named) if tensors.has_nan(named[name]))
    return findings.already_nan(NonFiniteState(buffers=bad, ranks=(0,))) if bad else None


def _without_rows(step: MicroBatch, failing: Sequence[int] | None) -> list[MicroBatch]:
    """The good rows are the only healthy batch that there is to test a patch on."""
    rows = range(batches.length(step.batch) or 0)
    if not failing or not (good := [row for row in rows if row not in failing]):
        return []
    return [replace(step, kept=batches.with_rows(step.batch, [good[row % len(good)] for row in rows]))]
