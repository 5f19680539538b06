"""One step, and where in it the training loop is."""

import math
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

import torch
from torch import Tensor

from lightning_nanguard.core.records import Diagnosis
from lightning_nanguard.core.trouble import UNJUDGED, Plan, Position, Reading
from lightning_nanguard.measure.meter import Losses, as_scalar
from lightning_nanguard.runtime.micro_batches import MAX_MICRO_BATCHES, MicroBatch


class Phase(Enum):
    CLOSED = auto()
    """No batch of this step has begun."""
    OPEN = auto()
    """A batch is running, and no optimizer has asked to step."""
    ACCUMULATING = auto()
    """Between two batches of the step. Their gradients wait for an optimizer."""
    JUDGED = auto()
    """An optimizer has asked to step, so the step ends with this batch."""


@dataclass(slots=True)
class Step:
    """A batch that ends in an optimizer step, or in several, with the micro-batches accumulated before it."""

    phase: Phase = Phase.CLOSED
    position: Position | None = None
    """Of its latest batch."""
    losses: Losses = field(default_factory=list)
    """Those that have not been read yet."""
    reading: Reading | None = None
    plan: Plan = UNJUDGED
    """Both are those of the first of its worst optimizer steps."""
    micro_batches: deque[MicroBatch] = field(default_factory=lambda: deque(maxlen=MAX_MICRO_BATCHES))
    updates: int = 0
    """How many of its optimizers have made their update."""
    had_backward: bool = False
    was_clipped: bool = False
    diagnosis: Diagnosis | None = None
    """One that could not wait for the end of the step."""
    error: Exception | None = None
    """What a non-finite value made it raise on this rank."""
    batches: int = 0
    """How many have begun, which may be more than `micro_batches` has kept."""
    retries: int = 0
    """How often it has been taken again with other samples."""
    replaced: int = 0
    """How many samples were replaced for that, on all ranks."""

    @property
    def in_batch(self) -> bool:
        return self.phase is Phase.OPEN or self.phase is Phase.JUDGED

    @property
    def is_watched(self) -> bool:
        """Not while a CUDA graph is being captured, when no kernel runs and a read is an error."""
        is_in_batch = self.phase is Phase.OPEN or self.phase is Phase.JUDGED
        return is_in_batch and not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def add_loss(self, loss: Tensor) -> None:
        self.losses.append((self.position.total_batch_idx if self.position else 0, as_scalar(loss)))

    def take_losses(self, divisor: int | None) -> tuple[Losses, float]:
        """For an optimizer that asks to step: the losses, and what turns their sum into the mean.

        The loop has divided each by `divisor`, even in an epoch's last step, which may have fewer. A manual step's
        losses have none, and are summed.
        """
        losses, self.losses, self.phase = self.losses, [], Phase.JUDGED
        return losses, divisor / len(losses) if divisor and 0 < len(losses) < MAX_MICRO_BATCHES else 1

    def end_batch(self) -> bool:
        """Return whether the step ends with this batch."""
        if self.phase is Phase.JUDGED or not self.losses:
            return True
        self.phase = Phase.ACCUMULATING
        if len(self.losses) > MAX_MICRO_BATCHES:
            (index, first), (_, second) = self.losses[:2]
            self.losses[:2] = [(index, first + second)]
        return False

    def for_retry(self) -> "Step":
        """The same step at its start, once its bad samples have been replaced."""
        replaced = self.replaced + (self.diagnosis.failing_samples if self.diagnosis else 0)
        return Step(Phase.OPEN, batches=self.batches, retries=self.retries + 1, replaced=replaced)

    def add(self, reading: Reading, plan: Plan) -> None:
        if self.reading is None:
            self.reading, self.plan = reading, plan
        elif plan.verdict > self.plan.verdict:
            self.reading, self.plan = _merge(self.reading, reading, worst=reading), plan
        else:
            self.reading = _merge(self.reading, reading, worst=self.reading)


def _merge(first: Reading, second: Reading, worst: Reading) -> Reading:
    """One reading for a batch with several optimizer steps: the worst, with the gradients of both."""
    if len(first.squares) != len(second.squares):  # Parameters came or went in between.
        return worst._replace(squares=second.squares, weight_squares=second.weight_squares, gradients=second.gradients)
    pairs = zip(first.squares, second.squares, strict=True)
    squares = [max(one / first.unit**2, other / second.unit**2) for one, other in pairs]
    return worst._replace(
        grad_norm=math.nan if first.gradients or second.gradients else math.sqrt(sum(squares)),
        squares=squares,
        unit=1.0,
        weight_squares=first.weight_squares,
        gradients={**second.gradients, **first.gradients},
    )
