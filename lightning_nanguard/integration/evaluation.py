"""Feeds one of Lightning's validation, test or predict loops to an `EvaluationGuard`."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import Incident, Stage
from lightning_nanguard.handlers.evaluation import EvaluationGuard, Reports
from lightning_nanguard.integration import patches
from lightning_nanguard.integration.adapters import GuardedFit
from lightning_nanguard.integration.errors import is_control_flow
from lightning_nanguard.integration.loaders import LoaderTracker, source_of
from lightning_nanguard.integration.loop import LightningLoop
from lightning_nanguard.integration.patches import Wrapper, around_compiled_code
from lightning_nanguard.integration.runner import STEP_METHODS, LightningEvaluationRunner
from lightning_nanguard.runtime import results


class GuardedEvaluation:
    """Of the sanity check it reports only exceptions, since validation will meet the same batches again."""

    def __init__(
        self,
        trainer: Trainer,
        stage: Stage,
        config: Config,
        history: RunHistory,
        notify: Callable[[Incident], None],
        fit: GuardedFit | None,
        loaders: LoaderTracker | None,
    ) -> None:
        self._trainer, self._loop = trainer, LightningLoop(trainer) if fit is None else fit.loop
        self._loaders = loaders
        self._status = "finished" if fit is None else "running"
        runner = LightningEvaluationRunner(trainer, self._loop.state, stage, self._loop.ranks.sharded)
        reports = Reports.outside_fit(config, self._loop, history, notify) if fit is None else fit.reports
        self._guard = EvaluationGuard(config, self._loop, runner, history, reports)
        self._logged: dict[str, Tensor] = {}
        self._names: set[str] = set()
        self._batch_idx = self._loader = 0
        self._patches = ExitStack()
        if fit is None:
            self._patches.callback(self._loop.signals.close)
        patches.watch_evaluation(self._patches, trainer, STEP_METHODS[stage], self._step, self._log)

    def begin_batch(self, batch_idx: int, dataloader_idx: int) -> None:
        self._batch_idx, self._loader = batch_idx or 0, dataloader_idx

    def _step(self, original: Wrapper, *arguments: Any) -> Any:
        self._logged = {}
        position = self._loop.position._replace(batch_idx=self._batch_idx)
        loader = self._loader if self._loader or len(arguments) > 2 else None
        arguments = self._guard.record(position, arguments, source_of(self._loaders, arguments))
        try:
            output = original(*arguments)
        except Exception as error:
            if not is_control_flow(error):
                self._guard.note_error(error, loader)
            raise
        if not self._trainer.sanity_checking:
            self._guard.check(output, self._logged, loader)
        return output

    @around_compiled_code
    def _log(self, original: Wrapper, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        original(name, value, *args, **kwargs)
        self._note_logged(name, value)

    @torch.compiler.disable
    def _note_logged(self, name: str, value: Any) -> None:
        self._names.add(name)
        with self._loop.console.attempt("look at a logged value"):
            self._logged |= results.of_logged(name, value)

    def end(self) -> None:
        aggregates = {}
        if not self._trainer.sanity_checking:
            for name, value in self._trainer.callback_metrics.items():
                plain = name.partition("/dataloader_idx_")[0]
                if isinstance(value, Tensor) and self._names & {plain, plain.removesuffix("_epoch")}:
                    aggregates[name] = value
        self._guard.finish(aggregates, self._loop.position._replace(batch_idx=self._batch_idx), self._status)

    def close(self) -> None:
        self._patches.close()
