"""Replays a saved step."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.adapters.plain.internals import layers
from lightning_nanguard.adapters.plain.misuse import require_step
from lightning_nanguard.adapters.plain.runner import WORDS, FunctionRunner
from lightning_nanguard.core import wording
from lightning_nanguard.core.finding import Finding
from lightning_nanguard.core.records import Cause
from lightning_nanguard.diagnosis import advice, findings, reproduction
from lightning_nanguard.diagnosis.investigation import Investigation
from lightning_nanguard.diagnosis.replay.mode import Interruption, reason
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.diagnosis.reproduction import Reproduction, by_plain_name
from lightning_nanguard.runtime import precision, state, tensors
from lightning_nanguard.runtime.runner import StepRunner

_DTYPES = {name: dtype for dtype, name in tensors.DTYPE_NAMES.items()}


def replay(
    path: str | os.PathLike[str], module: nn.Module, *, loss_fn: Callable[..., Any] | None = None, debug: bool = False
) -> Cause:
    """Run an incident's step again with today's code, and return its cause.

    The step gets the saved batch, RNG state, weights and precision, on the device that ``module`` is on. Afterwards
    ``module`` is as it was. If the step is finite now, the phase is ``"unknown"`` and the evidence says so.

    Args:
        path: The incident's folder, or the file of its reproduction.
        module: The model, with the same parameters as when it was trained.
        loss_fn: For a model that is no ``LightningModule``. It gets the inputs that ``guard.loss`` got, or the batch.
        debug: Stop at the culprit.

    Raises:
        FloatingPointError: With ``debug``. The last frame of its traceback is the culprit line, with its locals.
        ValueError: If the folder holds no whole reproduction, or ``module`` does not fit the saved weights.
            Frozen weights of over 100 MB are not saved, so ``module`` has to hold the same ones.
    """
    folder = os.fspath(path)
    saved, model = reproduction.load(folder), layers(module)[-1]
    require_step("replay(path, model, loss_fn=...)", model, loss_fn)
    device = state.device_of(model)
    try:
        micro_batch = saved.micro_batch(device)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"the reproduction in {folder} is damaged ({wording.error_summary(error)})") from None
    with ExitStack() as stack:
        _put_state(saved, model, device, stack)
        runner = _runner(stack, module, loss_fn, _DTYPES.get(saved.autocast or ""))
        runner.default_dtype = _DTYPES[saved.default_dtype]
        investigation = Investigation(Replayer(runner, saved.loss_factor), micro_batch, saved.rank)
        try:
            cause = investigation.run(saved.growth)
        except (Exception, Interruption) as error:
            return findings.unknown("the step could not be replayed", reason(error))
        if debug and cause is not None:
            investigation.stop_at(cause)
    if cause is not None:
        return cause if loss_fn is None else advice.reworded(cause, WORDS)
    finding = Finding("the step is finite: its loss, buffers and gradients all are.")
    if saved.device != device.type:
        finding = finding.adding(("Caution", f"it was saved on {saved.device}, where rounding and random draws differ"))
    return Cause(phase="unknown", _finding=finding)


def _runner(stack: ExitStack, module: nn.Module, loss_fn: Any, autocast: torch.dtype | None) -> StepRunner:
    if loss_fn is not None:
        with torch.autocast(state.device_of(module).type, autocast, enabled=autocast is not None):
            return FunctionRunner(module, loss_fn)
    from lightning_nanguard.adapters.lightning.reproduce import IdleRunner  # A plain loop may not need Lightning.

    (runner := IdleRunner(stack, layers(module)[-1])).autocast_dtype = autocast
    return runner


def _put_state(saved: Reproduction, module: nn.Module, device: torch.device, stack: ExitStack) -> None:
    weights: dict[str, Tensor] = by_plain_name(module.named_parameters())
    shapes = {name: weight.shape for name, weight in weights.items()}
    expected = {name: tuple(weight.shape) for name, weight in (saved.weights | saved.left_out).items()}
    if misfits := [name for name, shape in expected.items() if shapes.get(name) != shape]:
        raise ValueError(
            f"the module does not fit the saved weights: it lacks, or has another shape for, {wording.listing(misfits)}"
        )
    _check_frozen_weights(saved, weights, stack)
    values = saved.weights | saved.buffers
    for name, tensor in (weights | by_plain_name(state.named_buffers(module))).items():
        if name in values:
            stack.enter_context(tensors.holding(tensor, values[name].to(tensor.device)))
    for name, weight in weights.items():
        stack.callback(weight.requires_grad_, weight.requires_grad)
        weight.requires_grad_(name not in saved.frozen and tensors.is_float(weight))
    for name, part in by_plain_name(module.named_modules()).items():
        stack.callback(setattr, part, "training", part.training)
        part.training = name not in saved.evaluating
        if name in saved.in_float32:
            precision.run_in_float32(stack, part, device.type)


def _check_frozen_weights(saved: Reproduction, weights: dict[str, Tensor], stack: ExitStack) -> None:
    for name, stored in saved.left_out.items():
        if weights[name].dtype is not stored.dtype:  # A precision such as "bf16-true" had converted the module.
            stack.enter_context(tensors.holding(weights[name], weights[name].detach().to(stored.dtype)))
    checksums = zip(saved.left_out, tensors.checksums([weights[name] for name in saved.left_out]), strict=True)
    if changed := [name for name, checksum in checksums if checksum != saved.left_out[name].checksum]:
        raise ValueError(
            f"the frozen weights were too large to save, and the module has other values in {wording.listing(changed)}."
            " Load the ones that the run had."
        )
