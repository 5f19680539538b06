"""The end of a fit whose device has failed for good. Only host memory is left, and no other rank can be reached."""

import logging
from contextlib import ExitStack, suppress
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.core import device_errors, files, wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.recovery.snapshot import Snapshot
from lightning_nanguard.runtime import containers
from lightning_nanguard.runtime.patching import Wrapper, patch

_ASSERT = (
    "a kernel's assert failed on the device, which this process can no longer use, so the step can be neither skipped"
    " nor replayed. Usually an index is out of range, or a NaN has reached `binary_cross_entropy`, `multinomial` or"
    " `bernoulli`. Kernels run asynchronously, so the traceback may show a later line. To find it, run again with"
    ' `CUDA_LAUNCH_BLOCKING=1`, or with `accelerator="cpu"`, where it is an ordinary exception.'
)


def find(device: torch.device) -> Exception | None:
    """The error that every call on the device now raises, if there is one.

    The exception that ended the fit may not show it: cuBLAS and cuDNN have their own words for an earlier assert.
    """
    try:
        torch.zeros((), device=device).item()
    except Exception as error:
        return error if device_errors.is_fatal(error) else None
    return None


def report(trainer: Trainer, engine: Engine, failure: Exception) -> str:
    """Save the newest snapshot, say what happened, and return those words."""
    loop, folder = engine.loop, engine.loop.checkpoints.folder or engine.config.folder
    path = folder and files.join(folder, f"device-failure-rank={loop.ranks.rank}-{engine.monitor.fit_id[:6]}.ckpt")
    what = f"the device failed ({wording.error_summary(failure)}), and this process can no longer use it."
    newest = engine.snapshots.newest()
    if newest is None:
        saved = "There is no snapshot to save."
    elif path is None:
        saved = "No snapshot was saved, since the Trainer writes no checkpoints."
    elif loop.ranks.sharded or (loop.ranks.rank and newest[1].is_on_rank_zero):
        saved = "No snapshot was saved, since this rank holds only a part of one."
    else:
        step, snapshot = newest
        try:
            with files.created(path) as file:
                torch.save(_checkpoint(trainer, snapshot), file)
            saved = f"The snapshot from step {step:,} was saved from host memory to {path}."
        except Exception as error:
            saved = f"The snapshot from step {step:,} could not be saved ({wording.error_summary(error)})."
    text = f"NanGuard: {_ASSERT if device_errors.is_assert(failure) else what} {saved}"
    Console(speaks=True).say(text, logging.ERROR)
    return text


class _Dumped(Exception):
    """Leaves `save_checkpoint` ahead of its write and its barrier."""


def _checkpoint(trainer: Trainer, snapshot: Snapshot) -> dict[str, Any]:
    """As after a rollback, the state is the snapshot's, and the step counts and schedules are the present ones."""
    checkpoint: dict[str, Any] = {}

    def keep(write: Wrapper, dumped: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        checkpoint.update(dumped)
        raise _Dumped

    with ExitStack() as stack, suppress(_Dumped):
        patch(stack, trainer.strategy, keep, "save_checkpoint")
        type(trainer).save_checkpoint(trainer, "", weights_only=True)  # The rest of a whole one reads the device.
    checkpoint["state_dict"] = trainer.lightning_module.state_dict(keep_vars=True)
    if all(type(optimizer).state_dict is Optimizer.state_dict for optimizer in trainer.optimizers):
        checkpoint["optimizer_states"] = [snapshot.optimizer_state(*each) for each in enumerate(trainer.optimizers)]
        checkpoint["lr_schedulers"] = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
        if snapshot.scaler:
            checkpoint[type(trainer.precision_plugin).__qualname__] = snapshot.scaler
    copies = snapshot.host_tensors()

    def on_host(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies and not tensor.is_cpu:
            raise ValueError(f"it has no plain copy of a {type(tensor).__name__} of shape {list(tensor.shape)}")
        return copies.get(id(tensor), tensor)

    return {key: containers.map_tensors(value, on_host) for key, value in checkpoint.items()}
