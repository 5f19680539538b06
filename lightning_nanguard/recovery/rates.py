"""The cut of the learning rate."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from lightning_nanguard.runtime import internals
from lightning_nanguard.runtime.optimizers import rates_as_set
from lightning_nanguard.runtime.patching import patch, without_patches
from lightning_nanguard.runtime.state import TrainingState

_Group = dict[str, Any]


class RateCut:
    """Keeps the cut rate in the optimizers' groups, where loggers read it. Schedulers and checkpoints get the own rate.

    Other code may set a rate too. One that is nearer to the cut rate than to the own one is taken to be derived from
    it, as by `group["lr"] *= 0.99`, and is not cut a second time.
    """

    def __init__(self, state: TrainingState) -> None:
        self._state, self._factor = state, 1.0
        self._cut: list[tuple[_Group, Any, Any]] = []
        """Each group, with its own rate and the one that it was given."""
        self._is_lifted = False
        self._patched: list[Any] = []
        self._patches = ExitStack()
        self._as_set = rates_as_set(state.optimizers, state.schedulers)

    def _groups(self) -> list[_Group]:
        return [group for optimizer in self._state.optimizers for group in optimizer.param_groups]

    def renew(self) -> None:
        """Take in any rate that other code has set since."""
        if self._factor != 1:
            self.apply(self._factor)

    def apply(self, factor: float) -> None:
        if factor == 1 == self._factor:
            return
        self._lift()
        self._factor = factor
        self._patch([*self._state.optimizers, *self._state.schedulers] if factor != 1 else [])
        for group in self._groups() if factor != 1 and not self._is_lifted else ():
            if (own := group.get("lr")) is not None:
                group["lr"] = cut = own * factor
                self._cut.append((group, own, cut))

    def _lift(self) -> None:
        while self._cut:
            group, own, cut = self._cut.pop()
            if group["lr"] is cut and not (isinstance(cut, Tensor) and internals.version(cut)):
                group["lr"] = own
            elif abs(group["lr"]) < math.sqrt(self._factor) * abs(own):
                group["lr"] = group["lr"] / self._factor

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._lift()
        was_lifted, self._is_lifted = self._is_lifted, True
        try:
            yield
        finally:
            self._is_lifted = was_lifted
            self.renew()

    def _patch(self, owners: list[Any]) -> None:
        if owners == self._patched:
            return
        self._patches.close()
        self._patched = owners
        for owner in owners:
            patch(self._patches, owner, self._state_dict, "state_dict")
            if owner not in self._state.optimizers:
                patch(self._patches, owner, self.without_cut, "step")
            if hasattr(owner, "get_last_lr"):
                patch(self._patches, owner, self._last_rates, "get_last_lr")

    def without_cut(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.lifted():
            return original(*args, **kwargs)

    def _state_dict(self, original: Callable[[], Any]) -> Any:
        return self.without_cut(without_patches, original)  # A scheduler's state is its attributes.

    def _last_rates(self, original: Callable[[], list[Any]]) -> list[Any]:
        return original() if self._is_lifted else [rate * self._factor for rate in original()]

    def highest(self) -> tuple[float, float] | None:
        """The highest rate that the user has set, and the own rate that its schedule has now reached."""
        with self.lifted():
            rates = [(id(group), float(group["lr"])) for group in self._groups() if group.get("lr") is not None]
        return max(((self._as_set.get(key, rate), rate) for key, rate in rates), default=None)
