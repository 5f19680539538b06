import difflib
from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase

import lightning.pytorch as pl
from torch import nn
from typing_extensions import override

from lightning_nanguard.callbacks.base import Callback
from lightning_nanguard.runtime import internals, precision, state


class KeepInFloat32(Callback):
    """Runs some modules outside autocast, so that they cannot overflow fp16. An incident's report says which.

    Their half-precision inputs are cast to fp32, and their outputs stay in fp32. This holds in training, validation,
    testing and prediction. Parameters and ``state_dict`` keys do not change.

    Args:
        modules: Names as in ``named_modules()``, or glob patterns such as ``"encoder.block.*.wo"``.

    Raises:
        ValueError: If a name or pattern matches no module, or if the weights themselves are in half precision.

    Example::

        trainer = Trainer(precision="16-mixed", callbacks=[KeepInFloat32(modules=["ffn.down"])])
    """

    _attachments = ("_applied",)

    def __init__(self, *, modules: Sequence[str]) -> None:
        self._patterns = [modules] if isinstance(modules, str) else list(modules)
        if not self._patterns or not all(isinstance(pattern, str) for pattern in self._patterns):
            raise ValueError(f"KeepInFloat32: `modules` should be one or more names or patterns, got {modules!r}")
        self._applied: ExitStack | None = None

    def _select(self, model: nn.Module) -> list[nn.Module]:
        named = [
            (internals.uncompiled_name(name), module) for name, module in state.named_modules(model, duplicates=True)
        ]
        selected: dict[nn.Module, None] = {}
        for pattern in map(internals.uncompiled_name, self._patterns):
            matches = [module for name, module in named if name and (name == pattern or fnmatchcase(name, pattern))]
            if not matches:
                names = [name for name, _ in named if name]
                near = [name for name in names if fnmatchcase(name, f"*.{pattern}")][:3]
                near = near or difflib.get_close_matches(pattern, names, n=3, cutoff=0.4)
                hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else "The names are `named_modules()`'s."
                raise ValueError(f"KeepInFloat32: no module matches {pattern!r}. {hint}")
            selected |= dict.fromkeys(part for module in matches for part in _callable_parts(module))
        return list(selected)

    def _remove(self) -> None:
        if self._applied is not None:
            self._applied.close()
            self._applied = None

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._remove()
        if trainer.precision in ("16-true", "bf16-true"):
            raise ValueError(
                f"KeepInFloat32 needs fp32 weights, and precision={trainer.precision!r} has none. Use"
                f" {trainer.precision.replace('true', 'mixed')!r}."
            )

    # The modules may be built as late as `configure_model`, so they are looked up when they are first needed.
    @override
    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._applied is None:
            selected, self._applied = self._select(pl_module), ExitStack()
            for module in selected:
                precision.run_in_float32(self._applied, module, trainer.strategy.root_device.type)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._remove()

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._remove()


def _callable_parts(module: nn.Module) -> list[nn.Module]:
    """The module itself or, for a container such as `ModuleList`, which is never called, what it holds."""
    if type(module).forward is nn.Module.forward or internals.is_a(module, "OptimizedModule"):
        return [part for child in module.children() for part in _callable_parts(child)]
    return [module]
