"""Whether weights are why every step of a fit fails, whatever is wrong with them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis.replay.across_ranks import Answer, ask_every_rank
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.diagnosis.trials import can_replay, is_empty
from lightning_nanguard.runtime import memory, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks

_STD = 0.02


def cure(
    replayer: Replayer, micro_batches: Sequence[MicroBatch], ranks: Ranks, console: Console, deadline: Deadline
) -> bool | None:
    """Whether the last batch fails, and passes with random weights. `None` if it cannot be replayed so.

    Sound weights may overflow fp16 too, so the replays are in fp32 where they can be. All ranks call this together.
    """
    last, weights = list(micro_batches)[-1:], replayer.runner.state.weights()
    fits = sum(map(tensors.size_in_bytes, weights.values())) < memory.available() / 2 / ranks.per_node
    if ranks.any(not (fits and can_replay(last))):
        return None
    change = Variation(dtype=None if ranks.sharded else torch.float32)

    def passes(vote: Vote | None) -> bool:
        return replayer.run(last[0], ReplayMode(deadline, vote), change).failure is None

    def replay(vote: Vote | None) -> Answer[bool]:
        with _redrawn(weights):
            random_ones_pass = passes(vote)
        present_ones_pass = passes(vote) or (vote is None and is_empty(replayer, last[0], deadline))
        return Answer(random_ones_pass and not present_ones_pass)

    answers = [answer.value for answer in ask_every_rank(ranks, console, replay)]
    return any(answers) or (None if None in answers else False)


@contextmanager
def _redrawn(weights: dict[str, Tensor]) -> Iterator[None]:
    """Masks stay as they are. Vectors and scalars are drawn positive, since they may be variances or temperatures."""
    masks, generator = tensors.find_nonfinite(weights), torch.Generator().manual_seed(0)
    parts = [part for name, weight in weights.items() if name not in masks for part in tensors.parts(weight)]
    with ExitStack() as stack:
        for part in filter(tensors.is_plain, parts):
            stack.callback(tensors.overwrite, part, part.detach().to("cpu", copy=True))
            drawn = torch.empty(part.shape, dtype=torch.float32, device="cpu").normal_(std=_STD, generator=generator)
            tensors.overwrite(part, drawn if part.dim() > 1 else drawn.abs())
        yield
