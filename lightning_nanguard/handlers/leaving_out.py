"""Keeps guilty samples out of the validation of a fit, whose values steer checkpoints and early stopping."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor

from lightning_nanguard.runtime import batches, results
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.step_state import StepState


def steers_the_run(bad: Sequence[str], found: Mapping[str, Tensor]) -> bool:
    """A logged value, a metric or a loss does. A larger output may just be labels with gaps."""
    return any(results.is_state(name) or found[name].numel() == 1 for name in bad)


def size_of(kept: MicroBatch) -> int:
    parts = kept.source.known_parts if kept.source else []
    is_collated = len(parts) == 1 and parts[0].loader.collates
    return len(parts[0].keys or ()) if is_collated else batches.length(kept.batch) or 1


class LeavingOut:
    """Lives for one loop on one rank. Once over half of a loader would be left out, the NaNs stay in."""

    def __init__(self, before_step: StepState, lengths: Sequence[float]) -> None:
        """`lengths` counts each loader's batches, and is Inf where that is not known."""
        self.before_step, self._lengths = before_step, lengths
        self._left_out: Counter[int] = Counter()

    def allows(self, loader: int, batch_idx: int, share: float) -> bool:
        """Ask to leave out a `share` of one batch."""
        length = self._lengths[loader] if self._lengths[loader] < math.inf else max(batch_idx + 1, 2)
        self._left_out[loader] += share  # type: ignore[assignment]
        return self._left_out[loader] <= length / 2
