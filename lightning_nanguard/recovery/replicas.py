"""The state that DDP keeps alike on all ranks, so that one copy can serve them all. All ranks call these together."""

from torch import Tensor

from lightning_nanguard.runtime import containers, tensors
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import TrainingState


def _candidates(state: TrainingState, with_optimizers: bool = True) -> list[Tensor]:
    weights = list(state.weights().values())
    tables = [getattr(optimizer, "state", {}) for optimizer in state.optimizers if with_optimizers]
    held = [each for table in tables for weight in weights for each in containers.tensors_in(table.get(weight))]
    return [each for each in (*weights, *held) if tensors.is_plain(each) and each.device == state.device]


def find(state: TrainingState, ranks: Ranks) -> set[int]:
    """The ids of the weights and their optimizer state, unless any of them has another norm on another rank."""
    if ranks.sharded or ranks.per_node == 1:
        return set()
    found = _candidates(state)
    first, *others = ranks.gather(tensors.squared_norms(found, state.device).tolist())
    return set(map(id, found)) if all(norms == first for norms in others) else set()


def spread(state: TrainingState, ranks: Ranks, with_optimizers: bool) -> None:
    """Give every rank the values of rank 0."""
    for tensor in _candidates(state, with_optimizers):
        ranks.broadcast_(tensor.data)
