"""Joins the stages to find out whether the user's clipping or optimizer copes with a non-finite gradient."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from lightning_nanguard.diagnosis.replay.sandbox import isolated
from lightning_nanguard.measure.state_check import StateCheck
from lightning_nanguard.recovery.snapshots import Snapshots
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.rngs import Rngs

_STATISTIC_SIZE = 10_000


def update_is_sound(
    update: Callable[[], None], involved: Sequence[object], loop: Loop, snapshots: Snapshots, check: StateCheck
) -> bool:
    """Make an update and take it back. Return whether it moved the weights and left all state finite.

    The attributes of what is `involved` are put back too. All ranks call this together, and get the same answer.
    """
    state, ranks = loop.state, loop.ranks
    weights = list(state.weights().values())
    gradients, before = [weight.grad for weight in weights], tensors.checksums(weights)
    with snapshots.taken_back() as is_safe:
        if not is_safe:
            return False
        is_sound = False
        with suppress(Exception), isolated(state, Rngs(state.model, state.device), involved) as contents:
            for tensor in contents.tensors.values():
                if tensor.numel() <= _STATISTIC_SIZE:  # Such as a running norm. The snapshot has the large ones.
                    contents.before_write(tensor)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
            update()
            is_sound = tensors.checksums(weights) != before and check.find_local() is None
        return not ranks.any(not is_sound)
