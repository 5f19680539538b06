"""One pass over the training data with no update, which names every bad sample."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch import nn

from lightning_nanguard.adapters.plain import internals, misuse
from lightning_nanguard.adapters.plain.scanning import PlainScan
from lightning_nanguard.core import files
from lightning_nanguard.core.records import Incident, TrainingHaltedError
from lightning_nanguard.core.samples import SampleId
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents
from lightning_nanguard.runtime import checkpoint_files

_WEIGHTS = ("current_model_state", "state_dict", "model", "model_state_dict")
"""Where checkpoints keep them. The first holds the trained ones where `WeightAveraging` has taken the second."""


def scan(
    model: nn.Module,
    data: Any,
    *,
    loss_fn: Callable[[Any], Any] | None = None,
    ckpt_path: str | os.PathLike[str] | None = None,
    sample_id: SampleId | None = None,
    default_root_dir: str | os.PathLike[str] | None = None,
    **trainer_arguments: Any,
) -> list[Incident]:
    """Run the training step and backward over a whole dataset with no update, and name every bad sample.

    It prints a report for each cause, writes ``bad_samples.jsonl``, and leaves ``model`` as it was.

    Args:
        model: A ``LightningModule`` or, with ``loss_fn``, any module.
        data: A loader. For a ``LightningModule`` it may be a datamodule.
        loss_fn: Gets a batch, and returns its loss. Call ``scan`` under the run's ``torch.autocast``.
        ckpt_path: A checkpoint whose weights to scan with, such as the last one of a run that has died.
        sample_id: As for :class:`NanGuardCallback`.
        default_root_dir: The results go to ``nanguard_runs/`` in it. By default it is the working directory.
        trainer_arguments: For a ``LightningModule``, those of the run's ``Trainer``, such as ``precision`` and
            ``max_steps``. By default it uses one device.

    Returns:
        One incident for each cause. The list is empty if all is finite.

    Raises:
        ValueError: If ``ckpt_path`` cannot be read.
    """
    inner = internals.layers(model)[-1]
    misuse.require_step("scan(model, loader, loss_fn=...)", inner, loss_fn)
    if loss_fn is not None and trainer_arguments:
        raise TypeError(f"With `loss_fn` there is no Trainer to take `{next(iter(trainer_arguments))}`.")
    checkpoint = None if ckpt_path is None else checkpoint_files.load(os.fspath(ckpt_path))
    if checkpoint is not None:
        key = next((key for key in _WEIGHTS if isinstance(checkpoint.get(key), dict)), None)
        checkpoint = {**checkpoint, "state_dict": checkpoint[key]} if key else {"state_dict": checkpoint}
    root = os.fspath(default_root_dir or os.getcwd())
    folder = files.scan_folder(root)
    guard: Any
    contents = ModuleContents(inner)
    for tensor in contents.tensors.values():
        contents.before_write(tensor)
    with ExitStack() as stack, suppress(TrainingHaltedError):
        stack.callback(contents.restore)
        for weight in inner.parameters():
            stack.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
        if loss_fn is not None:
            if checkpoint is not None:
                inner.load_state_dict(checkpoint["state_dict"])
            (guard := PlainScan(model, folder, sample_id)).run(data, loss_fn)
        else:
            from lightning_nanguard.callbacks.scanning import Scan  # A plain loop may not need Lightning.

            (guard := Scan(folder, sample_id, checkpoint)).run(inner, data, default_root_dir=root, **trainer_arguments)
    return list(guard.incidents)
