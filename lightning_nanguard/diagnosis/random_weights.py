"""Whether weights are why every step of a fit fails, whatever is wrong with them."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis.replay.across_ranks import Answer, ask_every_rank
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.diagnosis.trials import is_empty
from lightning_nanguard.runtime import memory, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks

_STD = 0.02


def cure(
    replayer: Replayer, micro_batches: Sequence[MicroBatch], ranks: Ranks, console: Console, deadline: Deadline
) -> bool | None:
    """Whether one of the batches fails, and passes with random weights and buffers. `None` if there is no replay.

    Sound weights may overflow fp16 too, so the replays are in fp32 where they can be. All ranks call this together.
    """
    state = replayer.runner.state
    held = state.weights() | state.buffers()
    fits = sum(map(tensors.size_in_bytes, held.values())) < memory.available() / 2 / ranks.per_node
    usable = [each for each in micro_batches if not each.why_not_replayable()]
    if not (count := min(ranks.gather(len(usable) if fits else 0))):
        return None
    latest, change = usable[-count:], Variation(dtype=None if ranks.sharded else torch.float32)

    def replay(vote: Vote | None) -> Answer[bool]:
        def passes(micro_batch: MicroBatch) -> bool:
            return replayer.run(micro_batch, ReplayMode(deadline, vote), change).failure is None

        with _redrawn(held, deadline):
            with_random = [passes(each) for each in latest]
        if vote is not None:  # The ranks keep step, so all replay every batch.
            with_own = [passes(each) for each in latest]
            return Answer(any(theirs and not ours for theirs, ours in zip(with_random, with_own, strict=True)))
        cured = itertools.compress(latest, with_random)
        return Answer(any(not (passes(each) or is_empty(replayer, each, deadline)) for each in cured))

    answers = [answer.value for answer in ask_every_rank(ranks, console, replay)]
    return any(answers) or (None if None in answers else False)


@contextmanager
def _redrawn(held: dict[str, Tensor], deadline: Deadline) -> Iterator[None]:
    """Masks stay as they are. Vectors and scalars are drawn positive, since they may be variances or temperatures."""
    masks, generator = tensors.find_nonfinite(held), torch.Generator().manual_seed(0)
    parts = [part for name, tensor in held.items() if name not in masks for part in tensors.parts(tensor)]
    with ExitStack() as stack:
        for part in filter(tensors.is_plain, parts):
            deadline.check()
            stack.callback(tensors.overwrite, part, part.detach().to("cpu", copy=True))
            drawn = torch.empty(part.shape, dtype=torch.float32, device="cpu").normal_(std=_STD, generator=generator)
            tensors.overwrite(part, drawn if part.dim() > 1 else drawn.abs())
        yield
