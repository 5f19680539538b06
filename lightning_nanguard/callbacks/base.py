"""What the callbacks have in common."""

from typing import TYPE_CHECKING, Any, Generic, TypeVar

import lightning.pytorch as pl
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from lightning_nanguard.adapters.lightning import internals, namespaces
from lightning_nanguard.adapters.lightning.fit import GuardedFit, MonitoredFit
from lightning_nanguard.adapters.lightning.loggers import record_outside_fit
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.formats import callback_state
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.runtime.internals import is_a

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _BothCallbacks
else:

    class _BothCallbacks(*(each.Callback for each in (namespaces.unified, namespaces.legacy) if each)):
        pass


class Callback(_BothCallbacks):
    """Serves the Trainers of both namespaces. A copy or a pickle of it is attached to none."""

    _attachments: tuple[str, ...] = ()
    """The attributes that tie it to a running Trainer. They are `None` when it is idle."""

    def __getstate__(self) -> dict[str, Any]:
        # Lightning sets `log` and `log_dict` to methods of the module, which would drag the module along.
        own = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return own | dict.fromkeys(self._attachments)

    def on_after_setup(self, fabric: Any, module: Any) -> None:
        """Only Fabric calls this."""
        Console(fabric.is_global_zero).warn(
            f"{type(self).__name__} does not support Lightning Fabric, and does nothing: this run is not guarded."
            " Use `with lightning_nanguard.NanGuard(model, optimizer) as guard:` around your loop."
        )

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        """Only Hugging Face's Trainer calls this."""
        raise TypeError(
            f"{type(self).__name__} is for Lightning's Trainer. For Hugging Face's, take it out of `callbacks`, and"
            " call `lightning_nanguard.guard_trainer(trainer)` before `trainer.train()`."
        )

    on_train_begin = on_init_end


Fit = TypeVar("Fit", MonitoredFit, GuardedFit)


class StepCallback(Callback, Generic[Fit]):
    """Forwards the hooks of a fit to an adapter, and keeps the run's totals through a checkpoint."""

    _attachments: tuple[str, ...] = ("_fit",)

    def __init__(self) -> None:
        self._history = RunHistory()
        self._fit: Fit | None = None
        self._is_for_fit = True

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, so that `torch.load(weights_only=True)` needs no class but this one."""
        return super().__getstate__() | {"_history": callback_state.to_dict(self._history)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _history=callback_state.from_dict(state["_history"]))

    def _attach(self, trainer: pl.Trainer) -> Fit | None:
        """The adapter for this fit, or `None` to stand aside."""
        raise NotImplementedError

    def _detach(self) -> None:
        if self._fit is not None:
            self._fit.close()
            self._fit = None

    def _reset(self) -> None:
        self._history = RunHistory()

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._history = callback_state.from_dict(state_dict)

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._detach()
        self._is_for_fit = stage == "fit"
        if stage != "fit":
            return
        if is_a(trainer.strategy, "DeepSpeedStrategy"):
            raise ValueError(
                f"{type(self).__name__} does not support DeepSpeed, whose engine scales, clips and steps out of a"
                " callback's sight. Remove the callback, or shard with FSDP."
            )
        if runs_on_xla(trainer):
            Console(trainer.is_global_zero).warn(
                f"{type(self).__name__} does not support XLA, and does nothing: this run is not guarded. Reading each"
                " step's gradients would break XLA's graph."
            )
        if trainer.fit_loop.total_batch_idx < 0:  # A new run. If it resumes one, the checkpoint is loaded after this.
            self._reset()

    @override
    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._speaks_for(trainer):
            record_outside_fit(trainer, self._history, None)

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._detach()
        if not runs_on_xla(trainer):
            self._fit = self._attach(trainer)

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.begin_batch()

    @override
    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor) -> None:
        if self._fit is not None:
            self._fit.before_backward(loss)

    @override
    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit is not None:
            self._fit.after_backward()

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._fit is not None:
            self._fit.end_batch()

    @override
    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._fit is not None:
            self._fit.finish()

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.finish(exception)
        elif self._speaks_for(trainer):
            record_outside_fit(trainer, self._history, exception)

    def _speaks_for(self, trainer: pl.Trainer) -> bool:
        """One record is enough, and a guard or a monitor that is attached to the fit has written its own."""
        ours = [each for each in internals.callbacks(trainer) if isinstance(each, StepCallback)]
        return self is ours[0] and not any(each._fit for each in ours)  # noqa: SLF001

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._detach()

    @override
    def state_dict(self) -> dict[str, Any]:
        return callback_state.to_dict(self._history)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # `test(ckpt_path=...)` must not turn the totals back, nor a learning rate finder in mid-run.
        if self._is_for_fit and self._fit is None:
            self._load(state_dict)


class MonitorCallback(StepCallback[MonitoredFit]):
    """Only observes. It stands aside beside a guard, which logs the same values."""

    _logs_gradients: bool

    @override
    def _attach(self, trainer: pl.Trainer) -> MonitoredFit | None:
        ours = [callback for callback in internals.callbacks(trainer) if isinstance(callback, StepCallback)]
        if not all(isinstance(callback, MonitorCallback) for callback in ours):
            return None
        return MonitoredFit(trainer, self._history, self._logs_gradients, timeline=self is ours[0])

    @override
    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._fit is not None:
            self._fit.before_update(optimizer)


def runs_on_xla(trainer: pl.Trainer) -> bool:
    parts = (trainer.accelerator, trainer.strategy, trainer.precision_plugin)
    return any("XLA" in base.__name__ for part in parts for base in type(part).__mro__)
