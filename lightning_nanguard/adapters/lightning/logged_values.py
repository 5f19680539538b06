"""What `self.log` has accumulated in a fit, and `trainer.callback_metrics`."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.runtime import tensors
from lightning_nanguard.runtime.state import LoggedValues


class LightningLoggedValues(LoggedValues):
    def __init__(self, trainer: Trainer, validating: bool = False) -> None:
        self._trainer, self._validating = trainer, validating
        self._results = internals.logged_results(trainer, validating)
        self._saved: dict[str, tuple[Any, ...]] = {}
        self._callback_metrics: dict[str, Tensor] = {}

    def capture(self) -> None:
        self._saved = {key: internals.result_state(result) for key, result in self._results.items()}
        self._callback_metrics = internals.callback_metrics(self._trainer).copy()

    def restore(self, only_nonfinite: bool = False) -> None:
        current, keys = internals.callback_metrics(self._trainer), list(self._results)
        if only_nonfinite:
            sums = {key: internals.result_state(result)[0] for key, result in self._results.items()}
            keys = tensors.find_nonfinite({key: total for key, total in sums.items() if isinstance(total, Tensor)})
        for key in keys:
            if key in self._saved:
                internals.rewind_result(self._results[key], self._saved[key])
                continue
            if self._validating:  # The other ranks go on with it.
                internals.empty_result(self._results[key])
                continue
            # There is no earlier value. A callback that monitors this one would raise if it found none at all.
            for name in internals.result_names(self._results.pop(key)):
                current.setdefault(name, torch.tensor(math.nan))
        for name in tensors.find_nonfinite({k: v for k, v in current.items() if isinstance(v, Tensor)}):
            current[name] = self._callback_metrics.get(name, current[name])

    def latest(self) -> dict[str, Tensor]:
        return internals.callback_metrics(self._trainer).copy()

    def publish(self, values: Mapping[str, Tensor]) -> None:
        internals.callback_metrics(self._trainer).update(values)
