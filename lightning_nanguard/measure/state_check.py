"""Looks for non-finite values in the state that training carries from step to step."""

from torch import Tensor

from lightning_nanguard.core.trouble import NonFiniteState
from lightning_nanguard.runtime import containers, internals, tensors
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import TrainingState, named_modules


class StateCheck:
    """Checks weights, buffers, optimizer state and weight averages.

    Inf in a buffer is a mask or a best-so-far, since a step that puts it there is undone, and NaN that a buffer holds
    from the start is a placeholder. A normalization layer's statistics are neither.
    """

    def __init__(self, state: TrainingState, ranks: Ranks) -> None:
        self._state = state
        self._ranks = ranks
        self._seen: set[str] = set()
        self._may_hold_inf: set[str] = set()
        self._may_hold_nan: set[str] = set()

    def find(self) -> NonFiniteState | None:
        """What is not finite on any rank. All ranks call this together."""
        mine = self.find_local()
        if not self._ranks.any(mine is not None):
            return None
        found = {rank: bad_state for rank, bad_state in enumerate(self._ranks.gather(mine)) if bad_state is not None}

        def union(kind: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for bad_state in found.values() for name in getattr(bad_state, kind)))

        return NonFiniteState(union("weights"), union("buffers"), union("optimizer"), union("averages"), tuple(found))

    def find_local(self) -> NonFiniteState | None:
        weights = self._state.weights()
        buffers = self._state.buffers()
        kinds = (weights, buffers, self._optimizer_state(weights), self._state.averages())
        everything = {(kind, name): tensor for kind, named in enumerate(kinds) for name, tensor in named.items()}
        bad = tensors.find_nonfinite(everything)
        bad_weights, bad_buffers, optimizer, averages = ([name for k, name in bad if k == kind] for kind in range(4))
        bad_buffers = [name for name in bad_buffers if not self._excuse(name, buffers[name])]
        self._seen.update(buffers)
        # Averaging a mask's -inf gives NaN, which is the averaging callback's own affair.
        excused = tuple(f".{name}" for name in self._may_hold_inf)
        averages = [name for name in averages if not name.endswith(excused)]
        bad_state = NonFiniteState(tuple(bad_weights), tuple(bad_buffers), tuple(optimizer), tuple(averages))
        return bad_state if bad_state.names else None

    def _excuse(self, name: str, buffer: Tensor) -> bool:
        if name in self._may_hold_nan:
            return True
        holds_nan, is_new = bool(tensors.values(buffer).isnan().any()), name not in self._seen
        if name not in self._may_hold_inf:
            owner = dict(named_modules(self._state.model))[name.rpartition(".")[0]]
            if internals.is_normalization(owner) and (holds_nan or not is_new):
                return False
        if holds_nan and not is_new:
            return False
        self._may_hold_inf.add(name)
        if holds_nan:
            self._may_hold_nan.add(name)
        return True

    def _optimizer_state(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        names = {id(weight): name for name, weight in weights.items()}
        found: dict[str, Tensor] = {}
        for index, optimizer in enumerate(self._state.optimizers):
            for weight, entries in optimizer.state.items():
                found |= containers.named_tensors(entries, f"optimizer{index}[{names.get(id(weight))!r}]")
        return found
