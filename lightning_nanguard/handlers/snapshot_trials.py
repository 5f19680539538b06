"""Replays batches with the weights of snapshots, for the policy to choose among them."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

from torch.optim import Optimizer

from lightning_nanguard.core.restore_points import RestorePoint, Trial
from lightning_nanguard.core.trouble import Trouble
from lightning_nanguard.diagnosis.diagnoser import Diagnoser
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.runtime.micro_batches import MicroBatch

_ROUNDING = 1e-4


class SnapshotTrials:
    """The `Trials` for one piece of trouble. All ranks call each method together, and get the same answer."""

    def __init__(
        self, diagnoser: Diagnoser, snapshots: Snapshots, trouble: Trouble, failed: Sequence[MicroBatch]
    ) -> None:
        self._snapshots = snapshots
        self._on_healthy = partial(diagnoser.try_weights, may_be_empty=not trouble.weight_growth)
        self._on_fault = partial(diagnoser.try_weights, may_be_empty=False, instead=failed)

    def __call__(self, point: RestorePoint | None, on_fault: bool = False) -> Trial | None:
        """A snapshot is held to the present objective, unless it fails with that."""
        try_weights = self._on_fault if on_fault else self._on_healthy
        if point is None:
            return try_weights(nullcontext())
        swapped_in = partial(self._snapshots.swapped_in, point)
        trial = try_weights(swapped_in(with_objective=False))
        return trial if trial is not None and trial.passed else try_weights(swapped_in(with_objective=True))

    def find_rival(self, optimizers: Sequence[Optimizer]) -> bool | None:
        """Count the optimizers whose older weights change the first loss."""
        base = self._on_healthy(self._snapshots.mixed(None)) if self._snapshots.points.kept else None
        if base is None or not base.passed:
            return None
        count = 0
        for optimizer in optimizers:
            if (trial := self._on_healthy(self._snapshots.mixed(optimizer))) is None:
                return None
            count += not all(map(partial(math.isclose, rel_tol=_ROUNDING), trial.losses, base.losses))
        return count > 1 if count else None
