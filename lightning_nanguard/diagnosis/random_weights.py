"""Tells what is due to the weights from what is due to the data or the code, by trying random weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis import empty_means
from lightning_nanguard.diagnosis.replay.across_ranks import Answer, ask_every_rank
from lightning_nanguard.diagnosis.replay.mode import Deadline, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.runtime import memory, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import named_modules

_VECTOR_STD = 0.02

Question = Callable[[float, float], bool]
"""Gets a batch's loss with the model's own weights, and then with random ones. Inf stands for a failure."""


def cures(own: float, random: float) -> bool:
    return own == math.inf and random < math.inf


def has_been_learned(own: float, random: float) -> bool:
    """For a batch whose loss is a mean over nothing. If it had no labels, no weights would change that."""
    return own != random and max(own, random) < math.inf


def compare(
    question: Question,
    replayer: Replayer,
    micro_batches: Sequence[MicroBatch],
    ranks: Ranks,
    console: Console,
    deadline: Deadline,
) -> bool | None:
    """Whether the answer is yes for one of the batches. `None` if there is no replay.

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
        def losses() -> list[float]:
            return [empty_means.loss_without_them(replayer, each, deadline, vote, change) for each in latest]

        with _redrawn(held, _norm_scales(state.model), deadline):
            with_random = losses()
        return Answer(any(map(question, losses(), with_random)))

    answers = [answer.value for answer in ask_every_rank(ranks, console, replay)]
    return any(answers) or (None if None in answers else False)


def _norm_scales(model: nn.Module) -> set[str]:
    """Normalization layers are known by name, since many libraries have their own."""
    layers = [name for name, module in named_modules(model) if "Norm" in type(module).__name__]
    return {f"{layer}.{key}" for layer in layers for key in ("weight", "running_var")}


@contextmanager
def _redrawn(held: dict[str, Tensor], ones: set[str], deadline: Deadline) -> Iterator[None]:
    """Masks stay as they are. The rest get the size that torch starts them at.

    Smaller ones would also cure code that saturates with any new model, and so put the blame on sound weights.
    """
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
