"""Looks for ruin: non-finite values in the state that training carries from step to step."""

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanguard.core.records import Ruin
from lightning_nanguard.runtime import batches, compat, state, tensors
from lightning_nanguard.runtime.ranks import Ranks


class Health:
    """Checks weights, buffers, optimizer state and weight averages.

    Inf in a buffer is a mask or a best-so-far, since a step that puts it there is undone, and NaN that a buffer holds
    from the start is a placeholder. A normalization layer's statistics are neither.
    """

    def __init__(self, trainer: Trainer, ranks: Ranks) -> None:
        self._trainer = trainer
        self._ranks = ranks
        self._seen: set[str] = set()
        self._may_hold_inf: set[str] = set()
        self._may_hold_nan: set[str] = set()

    def find(self) -> Ruin | None:
        """The ruin on any rank. All ranks call this together."""
        mine = self.find_local()
        if not self._ranks.any(mine is not None):
            return None
        found = {rank: ruin for rank, ruin in enumerate(self._ranks.gather(mine)) if ruin is not None}

        def union(kind: str) -> tuple[str, ...]:
            return tuple(dict.fromkeys(name for ruin in found.values() for name in getattr(ruin, kind)))

        return Ruin(union("weights"), union("buffers"), union("optimizer"), union("averages"), tuple(found))

    def find_local(self) -> Ruin | None:
        weights = state.named_weights(self._trainer)
        buffers = state.buffers(self._trainer.lightning_module)
        kinds = (weights, buffers, self._optimizer_state(weights), state.averages(self._trainer))
        everything = {(kind, name): tensor for kind, named in enumerate(kinds) for name, tensor in named.items()}
        bad = tensors.find_nonfinite(everything)
        bad_weights, bad_buffers, optimizer, averages = ([name for k, name in bad if k == kind] for kind in range(4))
        bad_buffers = [name for name in bad_buffers if not self._excuse(name, buffers[name])]
        self._seen.update(buffers)
        # Averaging a mask's -inf gives NaN, which is the averaging callback's own affair.
        excused = tuple(f".{name}" for name in self._may_hold_inf)
        averages = [name for name in averages if not name.endswith(excused)]
        ruin = Ruin(tuple(bad_weights), tuple(bad_buffers), tuple(optimizer), tuple(averages))
        return ruin if ruin.names else None

    def _excuse(self, name: str, buffer: Tensor) -> bool:
        if name in self._may_hold_nan:
            return True
        holds_nan, is_new = bool(tensors.values(buffer).isnan().any()), name not in self._seen
        if name not in self._may_hold_inf:
            owner = dict(state.named_modules(self._trainer.lightning_module))[name.rpartition(".")[0]]
            if compat.is_normalization(owner) and (holds_nan or not is_new):
                return False
        if holds_nan and not is_new:
            return False
        self._may_hold_inf.add(name)
        if holds_nan:
            self._may_hold_nan.add(name)
        return True

    def _optimizer_state(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        names = {id(weight): name for name, weight in weights.items()}
        found = {}
        for index, optimizer in enumerate(self._trainer.optimizers):
            for weight, entries in optimizer.state.items():
                for path, tensor in batches.named_tensors(entries, f"optimizer{index}[{names.get(id(weight))!r}]"):
                    found[path] = tensor
        return found
