"""Whether weights are wrecked, where no batch has been healthy that they could be tried on."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis.replay.across_ranks import Answer, ask_every_rank
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.diagnosis.trials import can_replay
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks

_LARGE_RMS, _HUGE_RMS = 2, 1000
_SMALL_PEAK = 0.1
_FAR_WORSE = 100


def find(
    replayer: Replayer,
    micro_batches: Sequence[MicroBatch],
    ranks: Ranks,
    console: Console,
    deadline: Deadline,
    is_resumed: bool,
) -> tuple[str, ...]:
    """The large weights, if a step that failed is finite once they are scaled down. All ranks call this together.

    Sound weights may overflow fp16 too. So the replays are in fp32, where wrecked ones fail or give a huge loss.
    """
    large: dict[str, Tensor] = {}
    with console.attempt("measure the weights' norms"):
        large = _large(replayer.runner.state.weights(), replayer.device, is_resumed)
    if ranks.any(not large or not can_replay(list(micro_batches)[-1:])):
        return ()
    change = Variation(dtype=torch.float32, ignores_loss=True)  # Sound weights can give a mean over nothing.

    def replay(vote: Vote | None) -> Answer[bool]:
        with ExitStack() as stack:
            for weight in large.values():
                stack.enter_context(tensors.holding(weight, weight.data / weight.data.abs().max() * _SMALL_PEAK))
            scaled = replayer.run(micro_batches[-1], ReplayMode(deadline, vote), change)
        present = replayer.run(micro_batches[-1], ReplayMode(deadline, vote), change)
        is_worse = present.failure is not None or present.loss > _FAR_WORSE * max(abs(scaled.loss), 1)
        return Answer(scaled.failure is None and math.isfinite(scaled.loss) and is_worse)

    are_to_blame = all(answer.value for answer in ask_every_rank(ranks, console, replay, is_enough=all))
    return ranks.broadcast(tuple(large)) if are_to_blame else ()


def _large(weights: dict[str, Tensor], device: torch.device, is_resumed: bool) -> dict[str, Tensor]:
    """A few may be large on purpose, so they count only if most matrices are, or if training has made one huge."""
    masks = tensors.find_nonfinite(weights)
    plain = {name: weight for name, weight in weights.items() if tensors.is_plain(weight) and name not in masks}
    squares = dict(zip(plain, tensors.squared_norms(list(plain.values()), device).tolist(), strict=True))
    large = {name: weight for name, weight in plain.items() if squares[name] > _LARGE_RMS**2 * weight.numel()}
    is_huge = any(each.requires_grad and squares[name] > _HUGE_RMS**2 * each.numel() for name, each in large.items())
    matrices = [name in large for name, weight in plain.items() if weight.dim() > 1]
    return large if (is_resumed and is_huge) or sum(matrices) > max(len(matrices) / 2, 1) else {}
