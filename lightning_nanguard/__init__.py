"""Keeps NaNs out of a PyTorch training run, and says where they came from."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_nanguard.adapters.plain.explaining import explain
    from lightning_nanguard.adapters.plain.guard import NanGuard
    from lightning_nanguard.adapters.reproduce import replay
    from lightning_nanguard.adapters.transformers import guard_trainer
    from lightning_nanguard.callbacks.activation_monitor import ActivationMonitor
    from lightning_nanguard.callbacks.gradient_monitor import GradientMonitor
    from lightning_nanguard.callbacks.keep_in_float32 import KeepInFloat32
    from lightning_nanguard.callbacks.loss_scale_monitor import LossScaleMonitor
    from lightning_nanguard.callbacks.nan_guard import NanGuardCallback
    from lightning_nanguard.core.records import Cause, Incident, TrainingHaltedError
    from lightning_nanguard.diagnosis.replay.sandbox import is_replaying
    from lightning_nanguard.scanning import scan

__all__ = [
    "ActivationMonitor",
    "Cause",
    "GradientMonitor",
    "Incident",
    "KeepInFloat32",
    "LossScaleMonitor",
    "NanGuard",
    "NanGuardCallback",
    "TrainingHaltedError",
    "explain",
    "guard_trainer",
    "is_replaying",
    "replay",
    "scan",
]

# TensorBoard imports this package at every start, and must not wait for torch and Lightning.
_HOMES = {
    "ActivationMonitor": "callbacks.activation_monitor",
    "Cause": "core.records",
    "GradientMonitor": "callbacks.gradient_monitor",
    "Incident": "core.records",
    "KeepInFloat32": "callbacks.keep_in_float32",
    "LossScaleMonitor": "callbacks.loss_scale_monitor",
    "NanGuard": "adapters.plain.guard",
    "NanGuardCallback": "callbacks.nan_guard",
    "TrainingHaltedError": "core.records",
    "explain": "adapters.plain.explaining",
    "guard_trainer": "adapters.transformers",
    "is_replaying": "diagnosis.replay.sandbox",
    "replay": "adapters.reproduce",
    "scan": "scanning",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
