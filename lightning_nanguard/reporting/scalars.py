"""Which scalars a step gets, and when."""

import math
from collections.abc import Sequence

import numpy as np

from lightning_nanguard.core import tags
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.trouble import Reading, Verdict
from lightning_nanguard.runtime.loggers import Loggers

_MAX_BLOCKS = 32
_FIRST_TAGS, _MOST_TAGS_FOR_OVERFLOWS, _MOST_TAGS = 32, 48, 64
_TAGS_PER_STEP = 4


def group_into_blocks(names: Sequence[str]) -> list[str]:
    """Give each parameter a block: its module's name, cut as deep as leaves a few dozen blocks at most."""
    paths = [name.split(".")[:-1] or [name] for name in names]
    blocks = ["model"] * len(names)
    for depth in range(1, max(map(len, paths), default=0) + 1):
        deeper = [".".join(path[:depth]) for path in paths]
        distinct = list(dict.fromkeys(deeper))
        if len(distinct) > _MAX_BLOCKS:
            if len(set(blocks)) >= _MAX_BLOCKS // 4:
                break
            # A long stack of layers: neighbours share a block.
            size = math.ceil(len(distinct) / _MAX_BLOCKS)
            runs = [distinct[start : start + size] for start in range(0, len(distinct), size)]
            labels = {name: "_to_".join(dict.fromkeys([run[0], run[-1]])) for run in runs for name in run}
            return [labels[name] for name in deeper]
        blocks = deeper
    return blocks


class Scalars:
    """Writes the loss scale's scalars, the gradients', or both. No value that it writes is NaN or Inf."""

    def __init__(self, loggers: Loggers, history: RunHistory, scale: bool, gradients: bool) -> None:
        self._loggers, self._history = loggers, history
        self._scale, self._gradients = scale, gradients

    def set_parameters(self, names: Sequence[str]) -> None:
        blocks = group_into_blocks(names)
        numbers = {block: number for number, block in enumerate(dict.fromkeys(blocks))}
        self._block_tags = [tags.BLOCK_NORM + block for block in numbers]
        self._block_numbers = np.array([numbers[block] for block in blocks], dtype=np.intp)

    def write(self, step: int, reading: Reading, verdict: Verdict, lr_factor: float | None) -> None:
        """`lr_factor` is `None` without a guard."""
        common: dict[str, float] = {}
        tensorboard_only: dict[str, float] = {}
        if self._scale:
            common.update(self._totals(lr_factor))
            if reading.scale is not None:
                common["loss_scale"] = reading.scale
                common["loss_scale_log2"] = math.log2(reading.scale) if reading.scale > 0 else math.nan
        if self._gradients:
            common["grad_norm"] = reading.grad_norm
            common["nonfinite_parameters"] = len(reading.gradients)
            if self._loggers.has_tensorboard:
                tensorboard_only = self._per_parameter(reading, verdict)
        self._loggers.scalars(
            step,
            {tags.SCALARS + name: float(value) for name, value in common.items() if math.isfinite(value)},
            {tag: value for tag, value in tensorboard_only.items() if math.isfinite(value)},
        )

    def _totals(self, lr_factor: float | None) -> dict[str, float]:
        history = self._history
        totals = {
            "skip_rate": sum(history.recent_skips) / max(len(history.recent_skips), 1),
            "skipped_steps": history.skipped_steps,
            "overflows": history.overflows,
            "faults": history.faults,
        }
        if lr_factor is None:
            return totals
        once_needed = {
            name: count for name in ("rolled_back_steps", "replaced_samples") if (count := vars(history)[name])
        }
        return totals | once_needed | {"rollbacks": history.rollbacks, "lr_factor": lr_factor}

    def _add_tags(self, reading: Reading, verdict: Verdict) -> None:
        """NaN spreads backwards, so the last bad gradients are those nearest to its source. Tags are kept for them."""
        known, names = self._history.nonfinite_tags, list(reading.gradients)[::-1]

        def add(wanted: list[str], limit: int) -> None:
            known.extend([name for name in wanted if name not in known][: max(0, limit - len(known))])

        if verdict is not Verdict.OVERFLOW:
            add(names[:_FIRST_TAGS], _FIRST_TAGS)
            add(names[:_TAGS_PER_STEP], _MOST_TAGS)
        elif self._history.applied:  # Before that, the scale is still coming down from its start.
            add(names[:_TAGS_PER_STEP], _MOST_TAGS_FOR_OVERFLOWS)

    def _per_parameter(self, reading: Reading, verdict: Verdict) -> dict[str, float]:
        if reading.gradients:
            self._add_tags(reading, verdict)
        known = self._history.nonfinite_tags
        values = {tags.NONFINITE + name: reading.gradients.get(name, 0.0) for name in known}
        if len(reading.squares) == len(self._block_numbers):
            norms = np.sqrt(np.bincount(self._block_numbers, reading.squares)) / reading.unit
            values.update(zip(self._block_tags, norms.tolist(), strict=True))
        return values
