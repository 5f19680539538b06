"""Sets the loss scale after a skip, and keeps it off the floor, where the scaler itself would corrupt the weights."""

import math

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from lightning_nanguard.runtime import internals

_USUAL_START = 65536.0


def set_to(scaler: GradScaler, scale: float) -> None:
    scaler.load_state_dict(scaler.state_dict() | {"scale": scale})


def clamp(scaler: GradScaler, floor: float) -> None:
    if scaler.get_scale() < floor:
        set_to(scaler, floor)


def restart_if_collapsed(scaler: GradScaler, floor: float) -> tuple[float, float] | None:
    """Restart a scale that has already collapsed, and return it with the new one. It would take ages to regrow."""
    scale = scaler.get_scale()
    if floor * (1 - 1e-6) <= scale < math.inf:
        return None
    set_to(scaler, max(_USUAL_START, floor))
    return scale, scaler.get_scale()


def end_skipped_step(scaler: GradScaler, optimizer: Optimizer, lower: bool, scale: float | None = None) -> None:
    """With `lower` the scale backs off as it would have. Otherwise it becomes `scale`, or stays as it is."""
    if internals.scale_tensor(scaler) is None:
        return
    if lower:
        if not internals.is_unscaled(scaler, optimizer):
            scaler.unscale_(optimizer)
        scaler.update()
    else:
        scaler.update(scale or scaler.get_scale())  # This also forgets the step's record of Infs.
