"""Saves a faulty step, and replays it in another process."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import Tensor, nn

from lightning_nanguard.core import files, wording
from lightning_nanguard.core.formats import incidents
from lightning_nanguard.core.records import Cause
from lightning_nanguard.diagnosis import findings
from lightning_nanguard.diagnosis.investigation import Investigation, reason
from lightning_nanguard.diagnosis.replay.mode import Interruption
from lightning_nanguard.diagnosis.replay.packing import pack, unpack
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime import compat, precision, shadow, state, tensors
from lightning_nanguard.runtime.capture import MicroBatch
from lightning_nanguard.runtime.rngs import RngState

FORMAT = "nanguard-reproduction"
VERSION = 1
_DTYPES = {name: dtype for dtype, name in tensors.DTYPE_NAMES.items()}


def _plain(named: Any) -> dict[str, Any]:
    return {compat.uncompiled_name(name): item for name, item in dict(named).items()}


def describe_step(replayer: Replayer, micro_batch: MicroBatch, rank: int, growth: str) -> dict[str, Any]:
    """All that a reproduction holds besides the weights, which are the same on every rank."""
    assert micro_batch.rng is not None
    modules = _plain(replayer.model.named_modules())
    with replayer.rewound(micro_batch):
        buffers = {name: pack(buffer) for name, buffer in _plain(state.buffers(replayer.model)).items()}
        frozen = [
            name for name, weight in _plain(replayer.model.named_parameters()).items() if not weight.requires_grad
        ]
    rng = micro_batch.rng
    return {
        "format": FORMAT,
        "version": VERSION,
        "position": micro_batch.position,
        "rank": rank,
        "growth": growth,
        "batch": pack(micro_batch.batch),
        "arguments": pack(micro_batch.arguments),
        "iterated": micro_batch.iterated,
        "rng": pack([rng.python, rng.numpy, rng.cpu, rng.device, rng.held]),
        "device": replayer.device.type,
        "autocast": tensors.DTYPE_NAMES.get(replayer.autocast_dtype),  # type: ignore[arg-type]
        "default_dtype": tensors.DTYPE_NAMES[replayer.default_dtype],
        "loss_factor": replayer.loss_factor,
        "buffers": buffers,
        "frozen": frozen,
        "evaluating": [name for name, module in modules.items() if not module.training],
        "in_float32": [name for name, module in modules.items() if precision.is_kept_in_float32(module)],
    }


def save(path: str, step: dict[str, Any], model: nn.Module) -> None:
    weights = {name: weight.detach() for name, weight in _plain(model.named_parameters()).items()}
    try:
        with files.opened(path, "wb") as file:
            torch.save(step | {"weights": weights}, file)
    except BaseException:
        with suppress(OSError):
            files.remove(path)
        raise


def _load(folder: str) -> dict[str, Any]:
    phase = incidents.read(folder).cause.phase
    path = files.join(folder, incidents.REPRODUCTION)
    if not files.exists(path):
        raise ValueError(
            f"{folder} holds no reproduction (its phase is {phase}). Only the first `save_reproductions` faults keep"
            " one, and none that lies in the optimizer or in sharded weights."
        )
    try:
        with files.opened(path, "rb") as file:
            saved: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is cut short, or was not written by NanGuard ({type(error).__name__})") from None
    incidents.check_format(saved, FORMAT, VERSION, path)
    return saved


def replay(path: str | os.PathLike[str], module: pl.LightningModule) -> Cause:
    """Run an incident's step again with today's code, and return its cause.

    The step gets the saved batch, RNG state, weights and precision, on the device that ``module`` is on. Afterwards
    ``module`` is as it was. If the step is finite now, the phase is ``"unknown"`` and the evidence says so.

    Args:
        path: The incident's folder.
        module: The LightningModule, with the same parameters as when it was trained.

    Raises:
        ValueError: If the folder holds no whole reproduction, or ``module`` does not fit the saved weights.
    """
    folder = os.fspath(path)
    saved = _load(folder)
    with ExitStack() as stack:
        try:
            micro_batch = _micro_batch(saved, module.device)
            _put_state(saved, module, stack)
            forward_context = partial(_precision, saved["autocast"], saved["default_dtype"], module.device)
            loss_factor, rank = float(saved["loss_factor"]), int(saved["rank"])
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the reproduction in {folder} is damaged ({wording.error_summary(error)})") from None
        trainer = stack.enter_context(_idle_trainer(module))
        replayer = Replayer(trainer, forward_context=forward_context, rewind=shadow.do_nothing, loss_factor=loss_factor)
        investigation = Investigation(replayer, micro_batch, math.inf, rank)
        try:
            failure = investigation.trace()
        except (Exception, Interruption) as error:
            return findings.unknown("the step could not be replayed", reason(error))
        if failure is not None:
            return investigation.explain(failure, experiment=True, growth=saved["growth"], notes=[])
    moved = saved["device"] != module.device.type
    caution = (
        [("Caution", f"it was saved on {saved['device']}, where rounding and random draws differ")] if moved else []
    )
    return Cause(
        phase="unknown",
        evidence=wording.evidence("the step is finite: its loss, buffers and gradients all are.", caution),
    )


def _micro_batch(saved: dict[str, Any], device: torch.device) -> MicroBatch:
    rng = RngState(*unpack(saved["rng"], torch.device("cpu")))
    if saved["device"] != device.type:
        rng.device, rng.held = None, []
    batch, arguments = unpack(saved["batch"], device), unpack(saved["arguments"], device)
    return MicroBatch(**saved["position"], batch=batch, arguments=arguments, iterated=saved["iterated"], rng=rng)


def _put_state(saved: dict[str, Any], module: nn.Module, stack: ExitStack) -> None:
    weights: dict[str, Tensor] = _plain(module.named_parameters())
    shapes = {name: weight.shape for name, weight in weights.items()}
    if misfits := [name for name, weight in saved["weights"].items() if shapes.get(name) != weight.shape]:
        raise ValueError(
            f"the module does not fit the saved weights: it lacks, or has another shape for, {wording.listing(misfits)}"
        )
    values = saved["weights"] | saved["buffers"]
    for name, tensor in (weights | _plain(state.buffers(module))).items():
        if name in values:
            stack.enter_context(state.holding(tensor, values[name].to(tensor.device)))
    for name, weight in weights.items():
        stack.callback(weight.requires_grad_, weight.requires_grad)
        weight.requires_grad_(name not in saved["frozen"] and tensors.is_float(weight))
    for name, part in _plain(module.named_modules()).items():
        stack.enter_context(shadow.replaced(part, "training", name not in saved["evaluating"]))
        if name in saved["in_float32"]:
            stack.enter_context(precision.kept_in_float32(part, next(module.parameters()).device.type))


@contextmanager
def _precision(autocast: str | None, default: str, device: torch.device) -> Iterator[None]:
    dtype = None if autocast is None else _DTYPES[autocast]
    with precision.default_dtype(_DTYPES[default]), torch.autocast(device.type, dtype, dtype is not None, False):
        yield


@contextmanager
def _idle_trainer(module: pl.LightningModule) -> Iterator[pl.Trainer]:
    """A Trainer that never runs, from which the step can read its epoch, its step and its optimizers."""
    namespace: Any = pl if isinstance(module, pl.LightningModule) else pytorch_lightning
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.INFO, logging.root.manager.disable))
        trainer = namespace.Trainer(accelerator="cpu", devices=1, barebones=True)
    previous = compat.attached_trainer(module)
    module.trainer = trainer
    try:
        trainer.strategy.connect(module)
        trainer.training = True
        # Only manual optimization needs them, and `configure_optimizers` may ask for data that is not here.
        with suppress(Exception), shadow.restored(module):
            trainer.strategy.setup_optimizers(trainer)
        yield trainer
    finally:
        module.trainer = previous
