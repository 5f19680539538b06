import uuid
from contextlib import suppress
from typing import Any

import lightning.pytorch as pl
import torch
from typing_extensions import override

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.adapters.lightning.loggers import loggers_of
from lightning_nanguard.callbacks.base import Callback
from lightning_nanguard.core import wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.diagnosis.replay.sandbox import is_replaying
from lightning_nanguard.measure.activations import Probe, observable_modules
from lightning_nanguard.reporting import activations
from lightning_nanguard.reporting.timeline import Records
from lightning_nanguard.runtime.layer_values import LayerValues

_LEAST_HEADROOM = 4


class ActivationMonitor(Callback):
    """Samples the values that each module puts out, and their gradients. It changes nothing.

    Per module it records the largest finite magnitude, the non-finite fraction, the underflowed fraction (not 0, but
    under the dtype's smallest normal number) and the headroom (the dtype's limit over that magnitude). They appear in
    TensorBoard's NanGuard tab and in :meth:`table`. Gradients are as backward sees them, times any loss scale. It
    warns once for each module whose fp16 output comes within 4 times of the limit.

    Only rank 0 samples. Between samples it has no hook attached, and does not wait for the device.

    Args:
        every_n_steps: How many steps lie between samples. The first step is one.

    Example::

        monitor = ActivationMonitor()
        Trainer(callbacks=[monitor]).fit(model)
        print(monitor.table())
    """

    _attachments = ("_probe", "_writer")

    def __init__(self, *, every_n_steps: int = 250) -> None:
        if type(every_n_steps) is not int or every_n_steps < 1:
            raise ValueError(f"ActivationMonitor: `every_n_steps` should be 1 or more, got {every_n_steps!r}")
        self._every = every_n_steps
        self._next_step = 0
        self._sample: LayerValues | str = "No layer values have been sampled yet."
        self._probe: Probe | None = None
        self._writer: activations.LayerValuesWriter | None = None
        self._console = Console(speaks=True)
        self._warned: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """Plain values only, so the latest sample goes as its table."""
        return super().__getstate__() | {"_sample": self.table(), "_console": None, "_warned": sorted(self._warned)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _console=Console(speaks=True), _warned=set(state["_warned"]))

    def table(self) -> str:
        """The latest sample, one module a line."""
        return self._sample if isinstance(self._sample, str) else activations.table(self._sample)

    def __str__(self) -> str:
        return self.table()

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._next_step = internals.logger_step(trainer)
        loggers = loggers_of(trainer, self._console)
        if loggers.has_tensorboard:
            self._writer = activations.LayerValuesWriter(Records(loggers, uuid.uuid4().hex[:12], [], self._next_step))

    @override
    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._probe is not None:  # The last batch never reached its end.
            self._stop_sampling()
        if (step := internals.logger_step(trainer)) < self._next_step or not trainer.is_global_zero:
            return
        self._next_step = (step // self._every + 1) * self._every
        modules, compiled = observable_modules(pl_module)
        if compiled:
            names = wording.listing(map(wording.module_name, compiled))
            self._console.warn_once("compiled", f"ActivationMonitor cannot see into {names}, which is compiled.")
        self._probe = Probe(modules, is_replaying, self._console)

    @override
    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._probe is not None:
            self._finish_sample(trainer, self._probe)

    def _finish_sample(self, trainer: pl.Trainer, probe: Probe) -> None:
        self._probe = None
        with self._console.attempt("sample the layers"):
            self._sample = sample = probe.finish(internals.logger_step(trainer))
            self._warn_near_limit(sample)
            if self._writer is not None:
                self._writer.write(sample)

    def _warn_near_limit(self, sample: LayerValues) -> None:
        near = {}
        for name, dtype, (peak, _, _, headroom) in zip(sample.modules, sample.dtypes, sample.values[:, 0], strict=True):
            if dtype is torch.float16 and headroom <= _LEAST_HEADROOM and name not in self._warned:
                near[name] = peak
        if near:
            self._warned.update(near)
            listed = wording.listing((f"`{name}` ({wording.number(peak)})" for name, peak in near.items()), 8)
            self._console.warn(
                f"at step {sample.step:,} the output of {listed} is within {_LEAST_HEADROOM}x of fp16's limit of"
                " 65,504. Use bf16, or `KeepInFloat32` for such modules."
            )

    def _stop_sampling(self) -> None:
        if self._probe is not None:
            self._probe.remove()
            self._probe = None

    @override
    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop_sampling()

    @override
    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._writer = None

    @override
    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if self._probe is not None:
            with suppress(RuntimeError):  # The device may have failed, and that must not hide the first error.
                self._finish_sample(trainer, self._probe)
        self._writer = None
