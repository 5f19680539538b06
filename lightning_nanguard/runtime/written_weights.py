"""Finds the parameters that no optimizer trains and the step itself writes to, such as an EMA codebook."""

from torch import Tensor

from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.state import TrainingState

MOST_BYTES = 64 * 2**20


class WrittenWeights:
    """Compares checksums across one step, since a write through `.data` leaves no other mark.

    A weight that asks for a gradient and gets none is known only after a backward pass, so it is the second step.
    """

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self.names: set[str] = set()
        self._bytes = 0
        self.look_again()

    def look_again(self) -> None:
        self._unused: set[str] | None = None
        self._before: dict[str, int] = {}
        self.is_looking = True

    def before_step(self) -> None:
        if self._unused is not None:
            suspects = {name: w for name, w in self._weights().items() if name in self._unused or not w.requires_grad}
            self._before = _checksums({name: w for name, w in suspects.items() if name not in self.names})

    def after_backward(self) -> bool:
        """Return whether there are new names."""
        self.is_looking, weights = False, self._weights()
        if self._unused is None:  # With several optimizers, another one may be about to train it.
            self._unused = {name for name, w in weights.items() if w.grad is None and len(self._state.optimizers) == 1}
            self.is_looking = True
            return False
        now = _checksums({name: weights[name] for name in self._before.keys() & weights.keys()})
        known = len(self.names)
        for size, name in sorted((weights[name].nbytes, name) for name in now if now[name] != self._before[name]):
            if self._bytes + size <= MOST_BYTES:
                self._bytes += size
                self.names.add(name)
        return len(self.names) > known

    def _weights(self) -> dict[str, Tensor]:
        named = self._state.model.named_parameters()
        return {name: w for name, w in named if tensors.is_plain(w) and not w.is_meta and w.nbytes <= MOST_BYTES}


def _checksums(weights: dict[str, Tensor]) -> dict[str, int]:
    return dict(zip(weights, tensors.checksums(list(weights.values())), strict=True))
