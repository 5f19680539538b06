"""What a guard's state holds under the key `policy`."""

from typing import Any

from pydantic import TypeAdapter

from lightning_nanguard.core.levels import LOSS_WINDOW, median, spread_of
from lightning_nanguard.core.run_state import RunState

_ADAPTER = TypeAdapter(RunState)


def to_dict(state: RunState) -> dict[str, Any]:
    stored: dict[str, Any] = _ADAPTER.dump_python(state)
    return stored


def from_dict(stored: dict[str, Any]) -> RunState:
    if "levels" not in stored:
        stored = _upgrade_from_2(stored)
    state = _ADAPTER.validate_python(stored)
    if "has_rolled_back" not in stored:  # Up to version 3.
        state.has_rolled_back = state.attempts > 0 or state.lr_factor < 1
        state.levels.began = state.levels.first
        state.levels.spread = spread_of(state.levels.losses or [0])
    return state


def _upgrade_from_2(stored: dict[str, Any]) -> dict[str, Any]:
    """Versions 1 and 2 listed faults and replacements apart, and kept a history of each series."""
    losses, norms = ([v for _, v in stored.get(key, {}).get("history", ())] for key in ("loss", "grad_norm"))
    levels: dict[str, Any] = {"losses": losses[-LOSS_WINDOW:], "norms": norms[-5:], "top_norm": max(norms, default=0)}
    if losses:
        levels |= {"first": stored["loss"].get("first_level") or losses[0], "best": median(levels["losses"])}
    lost = [(step, 1.0) for step in stored.get("recent_faults", ())]
    lost += map(tuple, stored.get("recent_replacements", ()))
    return stored | {"recent_losses": sorted(lost), "levels": levels}
