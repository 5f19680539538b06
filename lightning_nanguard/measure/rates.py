"""Notices a learning rate that jumps, as after a bug in a schedule."""

from collections.abc import Iterable

from torch.optim import Optimizer

_JUMP = 10


class RateWatch:
    """A rate that is a tensor goes unwatched, since reading it could mean a wait for the device."""

    def __init__(self) -> None:
        self._last: dict[int, float] = {}

    def has_jumped(self, optimizers: Iterable[Optimizer]) -> bool:
        """Whether the highest rate of any of them is over ten times what it was at the last call."""
        jumped = False
        for optimizer in optimizers:
            rate = 0.0
            for group in optimizer.param_groups:
                if isinstance(own := group.get("lr"), float):
                    rate = max(rate, own)
            jumped |= rate > _JUMP * self._last.get(id(optimizer), rate)
            self._last[id(optimizer)] = rate
        return jumped
