"""A mean over nothing is not held against weights. They may just have no mistakes left, as under a margin loss."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.calls import op_name
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.containers import tensors_in
from lightning_nanguard.runtime.micro_batches import MicroBatch


def loss_without_them(
    replayer: Replayer, micro_batch: MicroBatch, deadline: Deadline, vote: Vote | None, change: Variation
) -> float:
    """The loss with 0 for each such mean. It is Inf if that fails, or if the step's own gradients are not finite."""
    if vote is None:  # Ranks in lockstep have to make the same replays.
        result = replayer.run(micro_batch, ReplayMode(deadline), change)
        if result.failure is None:
            return result.loss
    as_it_is = replayer.run(micro_batch, ReplayMode(deadline, vote), replace(change, ignores_loss=True))
    with_zeros = replayer.run(micro_batch, _ZeroForEmptyMeans(deadline, vote), change)
    return math.inf if as_it_is.failure or with_zeros.failure else with_zeros.loss


class _ZeroForEmptyMeans(ReplayMode):
    """Dead units can give a NaN loss with finite gradients too, but theirs begins in a whole layer's output."""

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        inputs = tensors_in(named)
        held = [values.contents(each) for each in inputs]  # Ahead of the op, which may write to them.
        result = op(*args, **kwargs)
        # Inf - Inf is an overflow, but 0 * Inf may be a sum times the reciprocal of a count.
        if any(each.nan for each in held) or all(each.kinds for each in held):
            return result
        by_count = op_name(op) in ("div", "div_") and not any(each.requires_grad for each in inputs[1:])
        for output in filter(tensors.is_plain, tensors_in(result)):
            is_mean = output.numel() == 1 or by_count or any(each.numel() == 0 for each in inputs)
            if is_mean and values.contents(output).nan:
                output.masked_fill_(output.isnan(), 0)
        return result
