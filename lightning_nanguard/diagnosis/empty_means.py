"""A mean over nothing is not held against weights. They may just have no mistakes left, as under a margin loss."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.calls import is_pointwise, op_name
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.containers import tensors_in
from lightning_nanguard.runtime.micro_batches import MicroBatch


def loss_without_them(
    replayer: Replayer, micro_batch: MicroBatch, deadline: Deadline, vote: Vote | None, change: Variation
) -> float:
    """The loss with 0 for each such mean. It is Inf if the step fails in any other way, or in its gradients."""
    if vote is None:  # Ranks in lockstep have to make the same replays.
        result = replayer.run(micro_batch, ReplayMode(deadline), change)
        if result.failure is None:
            return result.loss
    as_it_is = replayer.run(micro_batch, ReplayMode(deadline, vote), replace(change, ignores_loss=True))
    with_zeros = replayer.run(micro_batch, mode := _ZeroForEmptyMeans(deadline, vote), change)
    if as_it_is.failure or (with_zeros.failure and not mode.has_found_one):
        return math.inf
    return 0.0 if with_zeros.failure else with_zeros.loss  # The loss may be a logarithm of the mean.


class _ZeroForEmptyMeans(ReplayMode):
    """Dead units can give a NaN loss with finite gradients too, but theirs begins in a whole layer's output."""

    has_found_one = False

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        inputs = tensors_in(named)
        held = [values.contents(each) for each in inputs]  # Ahead of the op, which may write to them.
        result = op(*args, **kwargs)
        # Inf / Inf is an overflow, but 0 * Inf may be a sum times the reciprocal of a count.
        if any(each.nan for each in held) or all(each.kinds for each in held):
            return result
        is_over_nothing = any(each.numel() == 0 for each in inputs)  # `logsumexp` gives -inf then.
        for output in filter(tensors.is_plain, tensors_in(result)):
            found = values.contents(output)
            if found.kinds if is_over_nothing else found.nan and _may_be_mean(op, inputs, output):
                output.masked_fill_(~output.isfinite(), 0)
                self.has_found_one = True
        return result


def _may_be_mean(op: Any, inputs: list[Tensor], output: Tensor) -> bool:
    """It reduces to one number, as a loss with every label ignored does, or it divides by a count."""
    name = op_name(op).rstrip("_")
    if output.numel() == 1:
        return name in ("div", "mul") or not is_pointwise(op)
    return name == "div" and not any(each.requires_grad for each in inputs[1:])
