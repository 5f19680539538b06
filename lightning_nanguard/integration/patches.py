"""Every patch that this package makes, each on one object and never on a class.

Lightning has no hook around the step, the update or a checkpoint, so the guard wraps those methods for the length of a
fit. Each function puts its patches on `stack`, and closing that takes them off.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_nanguard.integration import internals
from lightning_nanguard.runtime import higher_order_internals, precision
from lightning_nanguard.runtime.data import internals as loader_internals
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.patching import Patch, is_patched, without_patches

Wrapper = Callable[..., Any]
"""Gets the original method, and then the call's arguments."""


def around_compiled_code(wrapper: Wrapper) -> Wrapper:
    """Dynamo leaves `wrapper` itself alone, and still compiles what it calls."""
    return torch.compiler.disable(wrapper, recursive=False)  # type: ignore[no-any-return]


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


# For a whole fit


def measure_steps(stack: ExitStack, trainer: Trainer, backward: Wrapper, before_clipping: Wrapper) -> None:
    """`backward` gets the loss before any scaling. `before_clipping` follows every `on_before_optimizer_step`."""
    stack.enter_context(Patch(trainer.strategy, "backward", backward))
    stack.enter_context(Patch(trainer.precision_plugin, internals.CLIP_GRADIENTS, before_clipping))


def guard_steps(stack: ExitStack, trainer: Trainer, training_step: Wrapper, update: Wrapper) -> None:
    """`training_step` follows every hook that could change the batch or the RNGs."""
    stack.enter_context(Patch(trainer.strategy, "training_step", training_step))
    stack.enter_context(Patch(trainer.precision_plugin, "optimizer_step", update))


def guard_raw_optimizers(stack: ExitStack, trainer: Trainer, step: Wrapper) -> None:
    """`self.optimizers(use_pl_optimizer=False)` bypasses Lightning. `step` gets the optimizer first."""
    for optimizer in trainer.optimizers:
        stack.enter_context(Patch(optimizer, "step", partial(step, optimizer)))
        stack.enter_context(Patch(optimizer, "state_dict", without_patches))  # A wrapper's may be its attributes.


def guard_checkpoints(stack: ExitStack, trainer: Trainer, save: Wrapper, after_exception: Wrapper) -> None:
    """After an exception there is no `teardown`, but the strategy hears of it once all callbacks have."""
    stack.enter_context(Patch(trainer, "save_checkpoint", save))
    stack.enter_context(Patch(trainer.strategy, "on_exception", after_exception))


def guard_saver(stack: ExitStack, saver: object, hook: Wrapper) -> None:
    """`hook` stands around each one in which a `ModelCheckpoint` saves."""
    for name in ("on_train_batch_end", "on_train_epoch_end", "on_validation_end", "on_train_end", "on_exception"):
        stack.enter_context(Patch(saver, name, hook))


def catch_within_ddp(stack: ExitStack, trainer: Trainer, training_step: Wrapper) -> None:
    """An exception must not pass through DDP's forward, which prepares the backward pass on its way out."""
    stack.enter_context(Patch(trainer.lightning_module, "training_step", training_step))


def retry_batches(stack: ExitStack, trainer: Trainer, run: Wrapper) -> None:
    """`run` stands around the step, backward and the optimizer, between the hooks for a batch's start and end."""
    loop = trainer.fit_loop.epoch_loop
    automatic = trainer.lightning_module.automatic_optimization
    stack.enter_context(Patch(loop.automatic_optimization if automatic else loop.manual_optimization, "run", run))


def run_in_float32(stack: ExitStack, module: nn.Module, device_type: str) -> None:
    stack.enter_context(Patch(module, "forward", partial(precision.call_in_float32, device_type)))


def runs_in_float32(module: nn.Module) -> bool:
    return is_patched(module, "forward", precision.call_in_float32)


# From `setup` to `teardown`


def follow_batches(stack: ExitStack, trainer: Trainer, process_dataloader: Wrapper, convert_input: Wrapper) -> None:
    """The first sees each loader before it is iterated, and the second each batch just as its loader gave it."""
    stack.enter_context(Patch(trainer.strategy, "process_dataloader", process_dataloader))
    stack.enter_context(Patch(trainer.precision_plugin, "convert_input", convert_input))


def leave_no_results(stack: ExitStack, trainer: Trainer) -> None:
    """For a scan. A plateau scheduler would ask for a score that it does not compute."""
    stack.enter_context(Patch(trainer, "save_checkpoint", nothing))
    stack.enter_context(Patch(trainer.fit_loop.epoch_loop, "update_lr_schedulers", nothing))


def follow_transfer(stack: ExitStack, trainer: Trainer, batch_to_device: Wrapper) -> None:
    stack.enter_context(Patch(trainer.strategy, "batch_to_device", batch_to_device))


def follow_loader(stack: ExitStack, loader: object, make_iterator: Wrapper) -> None:
    stack.enter_context(Patch(loader, loader_internals.MAKE_ITERATOR, make_iterator))


def follow_iterator(iterator: object, deliver: Callable[[Any, Any], None]) -> None:
    """`deliver` gets a loader's iterator and each batch. A `Patch` would keep the iterator and its workers alive."""
    if not loader_internals.is_torchs(iterator):
        return
    reference, next_batch = weakref.ref(iterator), getattr(type(iterator), loader_internals.NEXT_BATCH)

    def follow() -> Any:
        deliver(reference(), batch := next_batch(reference()))
        return batch

    vars(iterator)[loader_internals.NEXT_BATCH] = follow


def stop_following(iterator: object) -> None:
    vars(iterator).pop(loader_internals.NEXT_BATCH, None)


# For a validation, test or predict loop


def watch_evaluation(
    stack: ExitStack, trainer: Trainer, owner: object, method: str, step: Wrapper, log: Wrapper
) -> None:
    """Lightning keeps only the running mean of a logged value, which tells nothing after its first NaN.

    The `owner` of the step is the strategy or, where an exception must not pass through DDP's forward, the module.
    """
    stack.enter_context(Patch(owner, method, step))
    stack.enter_context(Patch(trainer.lightning_module, "log", log))


# From a skipped step until the next batch


def hold_step_schedulers(stack: ExitStack, trainer: Trainer) -> None:
    def all_but_steps(original: Wrapper, interval: str, *args: Any, **kwargs: Any) -> None:
        if interval != "step":
            original(interval, *args, **kwargs)

    stack.enter_context(Patch(trainer.fit_loop.epoch_loop, "update_lr_schedulers", all_but_steps))


def hold_scheduler(stack: ExitStack, scheduler: object) -> None:
    """For one that the user steps. A scheduler's `state_dict` is its attributes."""
    stack.enter_context(Patch(scheduler, "step", nothing))
    stack.enter_context(Patch(scheduler, "state_dict", without_patches))


def end_with_batch(stack: ExitStack, trainer: Trainer, hook: str, batch: Any) -> None:
    """After a step has run again, the hook for the end of the batch gets the batch that its outputs belong to."""

    def with_batch(place: int, original: Wrapper, *args: Any) -> None:
        original(*args[:place], batch, *args[place + 1 :])

    for callback in internals.callbacks(trainer):
        stack.enter_context(Patch(callback, hook, partial(with_batch, 3)))
    stack.enter_context(Patch(trainer.lightning_module, hook, partial(with_batch, 1)))


def follow_batch_end(stack: ExitStack, trainer: Trainer, hook: Wrapper) -> None:
    """The module's own `on_train_batch_end` runs after every callback's."""
    stack.enter_context(Patch(trainer.lightning_module, "on_train_batch_end", hook))


def follow_training(stack: ExitStack, trainer: Trainer, hook: Wrapper) -> None:
    """The strategy hears of the end of training once all callbacks and the module have."""
    stack.enter_context(Patch(trainer.strategy, "on_train_end", hook))


# Around a checkpoint


def wrap_checkpoint_write(stack: ExitStack, trainer: Trainer, write: Wrapper) -> None:
    stack.enter_context(Patch(trainer.strategy, "save_checkpoint", write))


def write_at_once(stack: ExitStack, plugin: Any) -> None:
    """For an `AsyncCheckpointIO`."""
    write = plugin.checkpoint_io.save_checkpoint
    stack.enter_context(Patch(plugin, "save_checkpoint", lambda original, *args, **kwargs: write(*args, **kwargs)))


def keep_earlier_checkpoints(stack: ExitStack, saver: object) -> None:
    for name in internals.AFTER_SAVING:
        stack.enter_context(Patch(saver, name, nothing))


def stop_saving_on_exception(stack: ExitStack, trainer: Trainer) -> None:
    for saver in trainer.checkpoint_callbacks:
        if getattr(saver, "save_on_exception", False):
            stack.enter_context(Patch(saver, "on_exception", nothing))


# For a replay


def detach_step(stack: ExitStack, trainer: Trainer, log: Wrapper) -> None:
    """Cut the step off from the loggers, checkpoints, optimizers, schedulers and the scaler."""

    def only_closure(original: Wrapper, *args: Any, closure: Any = None, **kwargs: Any) -> Any:
        return (closure or next((argument for argument in args[-1:] if callable(argument)), nothing))()

    for module in trainer.lightning_module.modules():
        if is_a(module, "LightningModule"):
            stack.enter_context(Patch(module, "log", log))
            stack.enter_context(Patch(module, "print", nothing))
    stack.enter_context(Patch(trainer, "save_checkpoint", nothing))
    stack.enter_context(Patch(trainer.strategy, "optimizer_step", only_closure))
    for optimizer in trainer.optimizers:
        stack.enter_context(Patch(optimizer, "step", only_closure))
    for config in trainer.lr_scheduler_configs:
        hold_scheduler(stack, config.scheduler)
    if (scaler := getattr(trainer.precision_plugin, "scaler", None)) is not None:
        for name in ("unscale_", "step", "update"):
            stack.enter_context(Patch(scaler, name, nothing))
    for op, plain in higher_order_internals.plain_versions():
        stack.enter_context(Patch(op, "dispatch", plain))


def divert_backward(stack: ExitStack, trainer: Trainer, backward: Wrapper) -> None:
    stack.enter_context(Patch(trainer.strategy, "backward", backward))
