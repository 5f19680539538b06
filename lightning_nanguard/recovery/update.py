"""What is done to an optimizer around one of its updates."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import LBFGS, Optimizer

from lightning_nanguard.runtime import containers, tensors
from lightning_nanguard.runtime.optimizers import parameters_of


class LearningRateCut:
    """Lowers the learning rates for one update. No scheduler sees it, so none can undo or compound it."""

    def __init__(self, optimizer: Optimizer, factor: float) -> None:
        self._optimizer, self._factor = optimizer, factor
        self._applied: list[tuple[dict[str, Any], Any, Any]] = []

    def apply(self) -> None:
        """Calling this again takes in any rate that has been set since."""
        if self._factor == 1:
            return
        self.lift()
        for group in self._optimizer.param_groups:
            if (rate := group.get("lr")) is not None:
                group["lr"] = cut = rate * self._factor
                self._applied.append((group, rate, cut))

    def lift(self) -> None:
        while self._applied:
            group, rate, cut = self._applied.pop()
            if group["lr"] is cut:  # Otherwise the optimizer has set a rate of its own.
                group["lr"] = rate

    def outside(self, closure: Callable[[], Any] | None) -> Callable[[], Any] | None:
        """The closure, run without the cut. It holds the user's step, which may read and set the rate."""
        return closure if closure is None or self._factor == 1 else partial(self._run_lifted, closure)

    def _run_lifted(self, closure: Callable[[], Any]) -> Any:
        self.lift()
        result = closure()
        self.apply()
        return result


class Rewind:
    """Takes back what an optimizer such as LBFGS or SAM does to the weights between the calls of its closure."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._weights = [(w, w.detach().clone()) for w in parameters_of(optimizer) if w.requires_grad]
        # The others change their running averages only after the last call, so a copy of those would be a waste.
        keep = tensors.fresh_copy if isinstance(optimizer, LBFGS) else lambda tensor: tensor
        self._state = {key: containers.map_tensors(entries, keep) for key, entries in optimizer.state.items()}

    def restore(self) -> None:
        for weight, saved in self._weights:
            tensors.overwrite(weight, saved)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
