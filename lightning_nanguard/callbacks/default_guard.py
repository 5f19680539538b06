import os
from typing import Any

import lightning.pytorch as pl
from typing_extensions import override

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.callbacks.base import Callback
from lightning_nanguard.callbacks.nan_guard import NanGuardCallback
from lightning_nanguard.callbacks.scanning import Scan
from lightning_nanguard.core import files
from lightning_nanguard.core.console import Console
from lightning_nanguard.runtime.internals import is_a


class DefaultGuard(Callback):
    """Holds a place in a Trainer's callbacks, and gives it to a guard if the script turns out to have none.

    That is known only in `setup`, after `configure_callbacks`. Having no state, this clashes with no `state_key`. The
    guard that it leaves is a plain one, so checkpoints pass between it and a script's own.
    """

    def __init__(self, keywords: dict[str, Any] | None) -> None:
        """Without `keywords`, it gives its place to a scan."""
        self._keywords = keywords

    @override
    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        callbacks, guards = internals.callbacks(trainer), list[NanGuardCallback]()
        own = [callback for callback in callbacks if isinstance(callback, NanGuardCallback)]
        if is_a(trainer.strategy, "DeepSpeedStrategy"):
            Console(trainer.is_global_zero).warn(
                "NANGUARD is set, but this run is not guarded: DeepSpeed's engine scales, clips and steps out of a"
                " callback's sight."
            )
        elif self._keywords is None:
            if stage != "fit":
                return
            if not any(isinstance(guard, Scan) for guard in own):
                names = next((guard._sample_id for guard in own), None)  # noqa: SLF001
                guards.append(Scan(files.scan_folder(os.fspath(trainer.default_root_dir)), names, exits=True))
        elif not own:
            guards.append(NanGuardCallback(**self._keywords))
        # A new list, since Lightning is iterating over the old one.
        trainer.callbacks = [  # type: ignore[attr-defined]
            kept for callback in callbacks for kept in (guards if callback is self else [callback])
        ]
        for guard in guards:
            guard.setup(trainer, pl_module, stage)
