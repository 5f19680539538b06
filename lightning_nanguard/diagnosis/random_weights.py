"""Whether weights are why every step of a fit fails, whatever is wrong with them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis.replay.across_ranks import Answer, ask_every_rank
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.diagnosis.trials import is_empty
from lightning_nanguard.runtime import memory, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import named_modules

_VECTOR_STD = 0.02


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

        with _redrawn(held, _norm_scales(state.model), deadline):
            with_random = [passes(each) for each in latest]
        with_own = [passes(each) for each in latest]
        cured = [each for each, theirs, ours in zip(latest, with_random, with_own, strict=True) if theirs and not ours]
        return Answer(any(vote is not None or not is_empty(replayer, each, deadline) for each in cured))

    answers = [answer.value for answer in ask_every_rank(ranks, console, replay)]
    return any(answers) or (None if None in answers else False)


def _norm_scales(model: nn.Module) -> set[str]:
    """Normalization layers are known by name, since many libraries have their own."""
    layers = [name for name, module in named_modules(model) if "Norm" in type(module).__name__]
    return {f"{layer}.{key}" for layer in layers for key in ("weight", "running_var")}


@contextmanager
def _redrawn(held: dict[str, Tensor], ones: set[str], deadline: Deadline) -> Iterator[None]:
    """They get the size that torch starts them at. Smaller ones would also cure code that no new model could run."""
    masks, generator = tensors.find_nonfinite(held), torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        for name, tensor in held.items():
            for part in filter(tensors.is_plain, () if name in masks else tensors.parts(tensor)):
                deadline.check()
                stack.callback(tensors.overwrite, part, part.detach().to("cpu", copy=True))
                drawn = _draw(part.shape, generator)
                tensors.overwrite(part, drawn.fill_(1) if name in ones and part.dim() == 1 else drawn)
        yield


def _draw(shape: torch.Size, generator: torch.Generator) -> Tensor:
    """Vectors and scalars are positive, since they may be variances or temperatures."""
    drawn = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.div_(math.sqrt(3 * shape[1:].numel())) if len(shape) > 1 else drawn.abs_().mul_(_VECTOR_STD)
