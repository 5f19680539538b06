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
        return max(map(self._has_jumped, optimizers), default=False)

    def _has_jumped(self, optimizer: Optimizer) -> bool:
        rates = (group.get("lr") for group in optimizer.param_groups)
        rate = max((each for each in rates if isinstance(each, float)), default=0.0)
        last, self._last[id(optimizer)] = self._last.get(id(optimizer), rate), rate
        return rate > _JUMP * last
