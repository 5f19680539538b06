"""The private names of Lightning that it takes to follow a batch from its loader, and to run a batch again.

`tests/adapters/lightning/test_data_internals.py` pins each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.patching import restored


def active_loaders(trainer: Trainer) -> tuple[list[Any], Any]:
    """The loaders of the running loop and, if each batch joins one from all of them, the pytree spec that says how."""
    loop = trainer._active_loop
    if loop is None or (combined := loop._combined_loader) is None:
        return [], None
    is_joined = combined._mode != "sequential" and not combined._spec.is_leaf()
    return combined.flattened, combined._spec if is_joined else None


def all_loaders(trainer: Trainer) -> list[Any]:
    fit = trainer.fit_loop
    loops: list[Any] = [fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop]
    return [each for loop in loops if loop._combined_loader is not None for each in loop._combined_loader.flattened]


def transfer_batch(trainer: Trainer, batch: Any, dataloader_idx: int) -> Any:
    """All that the loops do to a loader's batch before `on_*_batch_start`."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=dataloader_idx)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=dataloader_idx)


def batch_runner(trainer: Trainer) -> object:
    """Its `run` calls the step, backward and the optimizer, between the hooks for a batch's start and end."""
    loop = trainer.fit_loop.epoch_loop
    return loop.automatic_optimization if trainer.lightning_module.automatic_optimization else loop.manual_optimization


def take_back_steps(trainer: Trainer, global_step: int) -> None:
    """Forget the optimizer steps that have been counted since `global_step`."""
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    progress = loop.automatic_optimization.optim_progress.optimizer.step
    progress = progress if automatic else loop.manual_optimization.optim_step_progress
    steps = trainer.global_step - global_step
    for tracker in (progress.total, progress.current):
        tracker.ready -= steps
        tracker.completed -= steps


@contextmanager
def at_earlier_batch(trainer: Trainer, micro_batch: MicroBatch) -> Iterator[None]:
    """Let the loop take itself to be at a batch of this step that came before the present one."""
    with (
        internals.at_position(trainer, micro_batch.position),
        restored(trainer.fit_loop.epoch_loop.batch_progress, is_last_batch=False),
    ):
        yield


def set_logged_batch(trainer: Trainer, batch: Any) -> None:
    """The batch by whose size `self.log` weighs a value."""
    results = trainer._results
    assert results is not None
    results.batch, results.batch_size = batch, None
