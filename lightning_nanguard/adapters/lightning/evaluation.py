"""Feeds one of Lightning's validation, test or predict loops to an `EvaluationGuard`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.adapters.lightning.fit import GuardedFit
from lightning_nanguard.adapters.lightning.loaders import LoaderTracker, source_of
from lightning_nanguard.adapters.lightning.logged_values import LightningLoggedValues
from lightning_nanguard.adapters.lightning.loop import loop_of
from lightning_nanguard.adapters.lightning.runner import LightningEvaluationRunner
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Incident, Stage
from lightning_nanguard.diagnosis.replay.sandbox import is_replaying
from lightning_nanguard.engine.errors import is_control_flow
from lightning_nanguard.engine.evaluation import EvaluationGuard
from lightning_nanguard.runtime import results
from lightning_nanguard.runtime.patching import Wrapper, around_compiled_code, patch

_STEP_METHODS = {"validate": "validation_step", "test": "test_step", "predict": "predict_step"}


class GuardedEvaluation:
    """Of a scan's validation or the sanity check, it reports only an exception that ends the fit."""

    def __init__(
        self,
        trainer: Trainer,
        stage: Stage,
        config: Config,
        history: RunHistory,
        notify: Callable[[Incident], None],
        fit: GuardedFit | None,
        loaders: LoaderTracker | None,
        is_scan: bool,
    ) -> None:
        self._trainer, self._loop = trainer, loop_of(trainer) if fit is None else fit.loop
        self._loaders, self._is_quiet = loaders, trainer.sanity_checking or is_scan
        self._runner = runner = LightningEvaluationRunner(trainer, self._loop.state, stage, self._loop.ranks.sharded)
        logged = LightningLoggedValues(trainer, validating=True) if trainer.state.fn == "fit" else None
        lengths = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        self._guard = EvaluationGuard(
            config, self._loop, runner, history, notify, fit.engine if fit else None, logged, lengths, self._is_quiet
        )
        self._may_rerun = True
        self._logged: dict[str, Tensor] = {}
        self._names: set[str] = set()
        self._batch_idx = self._loader = 0
        self._patches = ExitStack()
        if fit is None:
            self._patches.callback(self._loop.signals.close)
        is_within_ddp = self._guard.leaves_out and self._loop.ranks.size > 1 and not self._loop.ranks.sharded
        owner = trainer.lightning_module if is_within_ddp else trainer.strategy
        patch(self._patches, owner, self._step, _STEP_METHODS[stage])  # No exception may pass through DDP's forward.
        patch(self._patches, trainer.lightning_module, self._log, "log")  # A running mean tells nothing after a NaN.

    def begin_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        self._batch_idx, self._loader = batch_idx or 0, dataloader_idx

    def _step(self, original: Wrapper, *arguments: Any) -> Any:
        if is_replaying():
            return original(*arguments)
        self._logged, self._may_rerun = {}, True
        position = self._loop.position()._replace(batch_idx=self._batch_idx)
        loader = self._loader if self._loader or len(arguments) > 2 else None
        arguments = self._guard.record(position, arguments, source_of(self._loaders, arguments))
        try:
            output = original(*arguments)
        except Exception as error:
            if is_control_flow(error) or (tie := self._guard.catch(error, loader, self._may_rerun)) is None:
                raise
        else:
            if self._guard.leaves_out or not self._trainer.sanity_checking:
                self._guard.check(output, self._logged | self._runner.gathered(), loader)
            return output
        return self._guard.stand_in(original, tie)

    @around_compiled_code
    def _log(self, original: Wrapper, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        original(name, value, *args, **kwargs)
        self._note_logged(name, value, bool(kwargs.get("sync_dist") and kwargs.get("on_step")))

    @torch.compiler.disable
    def _note_logged(self, name: str, value: Any, has_synchronized: bool) -> None:
        self._may_rerun &= not has_synchronized or self._loop.ranks.size == 1
        self._names.add(name)
        with self._loop.console.attempt("look at a logged value"):
            self._logged |= results.of_logged(name, value)

    def before_means(self) -> None:
        """Lightning averages the ranks' counts of samples as integers, which is exact only while they are equal."""
        if self._guard.leaves_out and self._loop.ranks.size > 1 and self._loop.ranks.any(self._guard.has_left_out):
            internals.count_samples_in_floats(internals.logged_results(self._trainer, validating=True))

    def end(self) -> None:
        aggregates = {}
        if not self._is_quiet:
            for name, value in self._trainer.callback_metrics.items():
                plain = name.partition("/dataloader_idx_")[0]
                if isinstance(value, Tensor) and self._names & {plain, plain.removesuffix("_epoch")}:
                    aggregates[name] = value
        self._guard.finish(aggregates, self._loop.position()._replace(batch_idx=self._batch_idx))

    def close(self) -> None:
        self._patches.close()
