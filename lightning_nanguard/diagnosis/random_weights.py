"""Tells what is due to the weights from what is due to the data or the code, by trying random weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis import empty_means
from lightning_nanguard.diagnosis.experiments.rows import RowSearch, batch_with_rows
from lightning_nanguard.diagnosis.replay.across_ranks import Answer, ask_every_rank
from lightning_nanguard.diagnosis.replay.mode import Deadline, ReplayMode, Vote
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.runtime import memory, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import named_modules

_VECTOR_STD = 0.02


class Comparison(NamedTuple):
    """A batch's loss with the model's own weights, and with random ones. Inf stands for a failure."""

    own: float
    random: float
    fails_in_few_rows: Callable[[], bool]


Question = Callable[[Comparison], bool]


def cures(batch: Comparison) -> bool:
    """Trained weights may saturate on an outlier where random ones do not. Its neighbours then clear them."""
    return batch.own == math.inf and batch.random < math.inf and not batch.fails_in_few_rows()


def has_been_learned(batch: Comparison) -> bool:
    """For one whose loss is a mean over nothing. If it had no labels, no weights would change that."""
    return batch.own != batch.random and max(batch.own, batch.random) < math.inf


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

    def fails(micro_batch: MicroBatch, batch: Any) -> bool:
        return replayer.run(micro_batch, ReplayMode(deadline), replace(change, batch=batch)).failure is not None

    def fails_in_few_rows(micro_batch: MicroBatch, vote: Vote | None) -> bool:
        rows = RowSearch(batch_with_rows(micro_batch), guesses=())
        if vote is None:  # Ranks in lockstep have to make the same replays.
            rows.run(partial(fails, micro_batch))
        return rows.are_few

    def replay(vote: Vote | None) -> Answer[bool]:
        def losses() -> list[float]:
            return [empty_means.loss_without_them(replayer, each, deadline, vote, change) for each in latest]

        with _redrawn(held, _norm_scales(state.model), deadline):
            with_random = losses()
        searches = [partial(fails_in_few_rows, each, vote) for each in latest]
        return Answer(any(map(question, map(Comparison, losses(), with_random, searches))))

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
