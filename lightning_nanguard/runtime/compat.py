"""Every private name of torch, Lightning and torchmetrics that this package touches.

`tests/test_compat.py` pins each of them.
"""

from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torchmetrics import Metric

from lightning_nanguard.runtime import shadow

FSDP_PREFIX = "_fsdp_wrapped_module."


def is_a(instance: object, class_name: str) -> bool:
    """`isinstance` by name, which holds for both of Lightning's namespaces and for classes that a version lacks."""
    return any(base.__name__ == class_name for base in type(instance).__mro__)


def overrides(instance: object, hook: str) -> bool:
    """Whether a callback or LightningModule has its own version of one of Lightning's hooks."""
    home = getattr(getattr(instance, hook, None), "__module__", None) or ""
    return not home.endswith((".callbacks.callback", ".core.hooks"))


# Lightning's loops


def logger_step(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.accumulate_grad_batches != 1 and trainer.fit_loop._should_accumulate()


def detects_anomalies(trainer: Trainer) -> bool:
    return trainer._detect_anomaly


def step_counter(trainer: Trainer) -> Any:
    """The object whose `completed` is `trainer.global_step`."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        return loop.automatic_optimization.optim_progress.optimizer.step.total
    return loop.manual_optimization.optim_step_progress.total


@contextmanager
def at_position(trainer: Trainer, total_batch_idx: int, batch_idx: int, epoch: int, global_step: int) -> Iterator[None]:
    """Make the Trainer report another position in the run, and then put its counters back."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    counter = step_counter(trainer)
    with (
        shadow.restored(progress.total, ready=total_batch_idx + 1),
        shadow.restored(progress.current, ready=batch_idx + 1),
        shadow.restored(trainer.fit_loop.epoch_progress.current, completed=epoch),
        shadow.restored(counter, completed=global_step),
        shadow.restored(trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.current),
    ):
        yield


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


def logged_results(trainer: Trainer) -> dict[str, Any]:
    """The accumulators behind `self.log` in training. They replace their tensors, and never edit them in place."""
    return trainer.fit_loop.epoch_loop._results


def result_state(result: Any) -> tuple[Any, ...]:
    fields = vars(result)
    return fields.get("value"), fields.get("cumulated_batch_size"), result.has_reset, result._computed


def rewind_result(result: Any, state: tuple[Any, ...]) -> None:
    value, batch_size, result.has_reset, result._computed = state
    for name, saved in (("value", value), ("cumulated_batch_size", batch_size)):
        if saved is not None:
            setattr(result, name, saved)
    result._forward_cache = None  # Or the value of the step before would be logged as this one's.


def callback_metrics(trainer: Trainer) -> dict[str, Tensor]:
    """`trainer.callback_metrics`, without the refresh that reading the property sets off."""
    return trainer._logger_connector._callback_metrics


def logger_prefix(logger: Any) -> str:
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""


def add_summary(logger: Any, summary: Any, step: int) -> None:
    logger.experiment._get_file_writer().add_summary(summary, step)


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
    """SWA hands back its average at the end even if that is of nothing, and so still the untrained weights."""
    if getattr(callback, "n_averaged", None) == 0:
        callback.transfer_weights(model, callback._average_model)


def mark_averaged(callback: Any, global_step: int) -> None:
    """Make `WeightAveraging` pass over a step."""
    if hasattr(callback, "_latest_update_step"):
        callback._latest_update_step = global_step


# Modules, metrics and tensors


class _ScriptBuffers(MutableMapping[str, Any]):
    """A TorchScript module's table of buffers, which is not quite a mapping."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def __getitem__(self, key: str) -> Any:
        return self._table[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._table[key] = value

    def __delitem__(self, key: str) -> None:
        raise TypeError("a TorchScript module keeps its buffers")

    def __iter__(self) -> Iterator[str]:
        return iter([str(key) for key, _ in self._table.items()])

    def __len__(self) -> int:
        return len(self._table)


def buffer_table(module: nn.Module) -> MutableMapping[str, Any]:
    return module._buffers if isinstance(module._buffers, dict) else _ScriptBuffers(module._buffers)


def is_normalization(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase)


def uncompiled_name(name: str) -> str:
    """The name that a module or parameter has when no part of the model is compiled."""
    return f"{name}.".replace("_orig_mod.", "").removesuffix(".")


def is_compiled(module: nn.Module) -> bool:
    own = getattr(module, "_compiler_ctx", None) or module._compiled_call_impl
    return own is not None or is_a(module, "OptimizedModule")


def metric_fields(metric: Metric) -> list[str]:
    """Its states, and the counters and extremes that wrappers such as `Running` keep beside them."""
    others = [name for name, value in vars(metric).items() if type(value) is int or isinstance(value, Tensor)]
    return list(dict.fromkeys([*metric._defaults, *others, "_computed", "_forward_cache"]))


def version(tensor: Tensor) -> int:
    """A counter of in-place edits. Tensors made in inference mode have none."""
    return 0 if tensor.is_inference() else tensor._version


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def tensor_id(tensor: Tensor) -> int:
    return int(tensor._cdata)


def norms(tensors: list[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, 2, dtype=dtype)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


# The GradScaler


def scale_tensor(scaler: GradScaler) -> Tensor | None:
    """The scale, without waiting for the device. It is `None` before the first backward pass."""
    return scaler._scale


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"] is OptState.UNSCALED


def unscales_itself(optimizer: Optimizer) -> bool:
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


# Autograd and the dispatcher


def running_node() -> Any:
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def newest_node_number() -> int:
    return int(torch._C._autograd._get_sequence_nr()) - 1


def custom_function_name(node: Any) -> str | None:
    function = getattr(node, "_forward_cls", None)
    return None if function is None else str(function.__name__)


def argument_schema(op: Any) -> Iterable[tuple[str, bool]]:
    """The name of each argument of an ATen op, and whether the op writes to it."""
    return [(item.name, item.alias_info is not None and item.alias_info.is_write) for item in op._schema.arguments]


@contextmanager
def unseen_by_modes() -> Iterator[None]:
    with torch.utils._python_dispatch._disable_current_modes():
        yield
