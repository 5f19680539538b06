"""Every private name of Lightning that this package touches. `tests/adapters/lightning/test_internals.py` pins each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.fabric.utilities.logger import _flatten_dict
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_nanguard.core.trouble import Position
from lightning_nanguard.runtime.patching import restored

CLIP_GRADIENTS = "_clip_gradients"
"""The precision plugin calls it after every `on_before_optimizer_step`, also under manual optimization."""
LATER_ATTRIBUTES = ("_hparams_name",)
"""Those that a LightningModule gains after `__init__`."""
LAST_SAVED = "_last_checkpoint_saved"
"""The path that a `ModelCheckpoint` will link `last.ckpt` to."""
AFTER_SAVING = ("_remove_checkpoint", "_link_checkpoint")
"""What it does to other files once it has saved one."""


# Lightning's loops


def logger_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def detects_anomalies(trainer: Trainer) -> bool:
    return trainer._detect_anomaly


def step_counter(trainer: Trainer) -> Any:
    """The object whose `completed` is `trainer.global_step`."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer.step.total
    return loop.manual_optimization.optim_step_progress.total


def position_reader(trainer: Trainer) -> Callable[[], Position]:
    """It reads the counters themselves, since it is called in every step."""
    loop, steps = trainer.fit_loop, step_counter(trainer)
    batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
    return lambda: Position(
        (batches.total.ready or 1) - 1, (batches.current.ready or 1) - 1, epochs.completed, steps.completed
    )


@contextmanager
def at_position(trainer: Trainer, position: Position) -> Iterator[None]:
    """Make the Trainer report another position in the run, and then put its counters back."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    with (
        restored(progress.total, ready=position.total_batch_idx + 1),
        restored(progress.current, ready=position.batch_idx + 1),
        restored(trainer.fit_loop.epoch_progress.current, completed=position.epoch),
        restored(step_counter(trainer), completed=position.global_step),
        restored(trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.current),
    ):
        yield


def set_progress(trainer: Trainer, epoch: int, global_step: int) -> None:
    """For a loss that depends on how far the run is, as with a warm-up."""
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.ready = epochs.started = epochs.processed = epochs.completed = epoch
    step_counter(trainer).completed = global_step


def untoggle(module: LightningModule) -> None:
    """Undo `toggle_optimizer` for every optimizer."""
    for parameter, requires_grad in module._param_requires_grad_state.items():
        parameter.requires_grad_(requires_grad)  # type: ignore[attr-defined]


def attached_trainer(module: LightningModule) -> Trainer | None:
    return module._trainer


def current_hook(module: LightningModule) -> str | None:
    return module._current_fx_name


def set_current_hook(module: LightningModule, name: str | None) -> None:
    module._current_fx_name = name


def logged_results(trainer: Trainer, validating: bool = False) -> dict[str, Any]:
    """The accumulators behind `self.log` in a fit. They replace their tensors, and never edit them in place."""
    loop = trainer.fit_loop.epoch_loop
    return loop.val_loop._results if validating else loop._results


def empty_result(result: Any) -> None:
    """Take back all its values, but leave it among those that the ranks will reduce."""
    if result.is_tensor:
        result.reset()
    result.has_reset, result._forward_cache = False, None


def count_samples_in_floats(results: dict[str, Any]) -> None:
    for result in results.values():
        if result.is_tensor and result.meta.is_mean_reduction:
            result.cumulated_batch_size = result.cumulated_batch_size.float()


def result_state(result: Any) -> tuple[Any, ...]:
    fields = vars(result)
    return fields.get("value"), fields.get("cumulated_batch_size"), result.has_reset, result._computed


def result_names(result: Any) -> list[str]:
    """The names under which it shows in `callback_metrics`."""
    meta = result.meta
    return [meta.name, *(meta.forked_name(on_step) for on_step in (True, False) if meta.forked)]


def rewind_result(result: Any, state: tuple[Any, ...]) -> None:
    value, batch_size, result.has_reset, result._computed = state
    for name, saved in (("value", value), ("cumulated_batch_size", batch_size)):
        if saved is not None:
            setattr(result, name, saved)
    result._forward_cache = None  # Or the value of the step before would be logged as this one's.


def callback_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """`trainer.callback_metrics`, without the refresh that reading the property sets off."""
    return trainer._logger_connector._callback_metrics


def logged_hyperparameters(trainer: Trainer) -> dict[str, Any]:
    """Flat, and without those that were saved with `logger=False`."""
    owners = (trainer.datamodule, trainer.lightning_module)  # type: ignore[attr-defined]
    logged = (dict(owner.hparams) for owner in owners if owner is not None and owner._log_hyperparams)
    return {name: value for values in logged for name, value in _flatten_dict(values).items()}


def logger_prefix(logger: Any) -> str:
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""


# Weight averaging


def averaging_callbacks(trainer: Trainer) -> list[Any]:
    return [callback for callback in callbacks(trainer) if hasattr(callback, "_average_model")]


def callbacks(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def averaged_tensors(callback: Any) -> dict[str, Tensor]:
    model = callback._average_model
    tensors = {} if model is None else {**dict(model.named_parameters()), **dict(model.named_buffers())}
    if hasattr(callback, "n_averaged"):  # SWA makes it only when it starts to average.
        tensors["n_averaged"] = torch.tensor(0) if callback.n_averaged is None else callback.n_averaged
    return tensors


def seed_empty_average(callback: Any, model: LightningModule) -> None:
    """It hands back its average at the end even if that is of nothing, and so still the untrained weights."""
    if (average := callback._average_model) is not None and averaged_tensors(callback).get("n_averaged") == 0:
        for target, source in zip(average.parameters(), model.parameters(), strict=True):
            target.data.copy_(source)
        if not hasattr(callback, "n_averaged"):  # `WeightAveraging` hands back the buffers too.
            for buffer, present in zip(average.module.buffers(), model.buffers(), strict=True):
                buffer.copy_(present)


def mark_averaged(trainer: Trainer, global_step: int) -> None:
    """Make `WeightAveraging` pass over a step."""
    for callback in averaging_callbacks(trainer):
        if hasattr(callback, "_latest_update_step"):
            callback._latest_update_step = global_step
