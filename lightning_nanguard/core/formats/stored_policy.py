"""What a guard's state holds under the key `policy`."""

import math
import statistics
from typing import Any

from pydantic import BaseModel, model_validator


class StoredLevels(BaseModel):
    first: float | None = None
    best: float = math.inf
    level: float = math.inf
    lost_for: int = 0
    top_norm: float = 0.0
    losses: list[float] = []
    norms: list[float] = []


class StoredCut(BaseModel):
    ceiling: float = 1.0
    doublings: int = 0
    lowest: float = math.inf
    total: float = 0.0
    count: int = 0


class StoredPolicy(BaseModel):
    steps: int = 0
    streak: int = 0
    recent_losses: list[tuple[int, float]] = []
    steps_with_bad_samples: list[int] = []
    harmless_streak: int = 0
    level_to_regain: float | None = None
    since_restore: int = 0
    since_rollback: int = 0
    attempts: int = 0
    lr_factor: float = 1.0
    cut: StoredCut = StoredCut()
    levels: StoredLevels = StoredLevels()

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Versions 1 and 2 listed faults and replacements apart, and kept a history of each series."""
        if "levels" in values:
            return values
        losses, norms = ([v for _, v in values.get(key, {}).get("history", ())] for key in ("loss", "grad_norm"))
        levels = StoredLevels(losses=losses[-25:], norms=norms[-5:])
        if losses:
            levels.first = values["loss"].get("first_level") or losses[0]
            levels.best, levels.top_norm = statistics.median(losses[-25:]), max(norms, default=0)
        lost = [(step, 1.0) for step in values.get("recent_faults", ())]
        lost += map(tuple, values.get("recent_replacements", ()))
        return values | {"recent_losses": sorted(lost), "levels": levels}
