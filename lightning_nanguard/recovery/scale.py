"""Keeps the loss scale off the floor, where the scaler itself would corrupt the weights."""

import math

from torch.amp.grad_scaler import GradScaler

_USUAL_START = 65536.0


def _set(scaler: GradScaler, scale: float) -> None:
    scaler.load_state_dict(scaler.state_dict() | {"scale": scale})


def has_sunk(scaler: GradScaler, before: float, floor: float) -> bool:
    """Whether a step lowered the scale from `before` to the floor or past it."""
    scale = scaler.get_scale()
    return scale < before and scale <= floor * (1 + 1e-6)  # The scaler rounds the floor to fp32.


def hold_at(scaler: GradScaler, floor: float) -> None:
    _set(scaler, floor)


def revive(scaler: GradScaler, floor: float) -> tuple[float, float] | None:
    """Restart a scale that has already collapsed, and return it with the new one. It would take ages to regrow."""
    scale = scaler.get_scale()
    if floor * (1 - 1e-6) <= scale < math.inf:
        return None
    _set(scaler, max(_USUAL_START, floor))
    return scale, scaler.get_scale()
