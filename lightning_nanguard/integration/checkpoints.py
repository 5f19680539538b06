"""The halt checkpoint, and the bookkeeping around a checkpoint that must not be written."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanguard.core import files, wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.trouble import NonFiniteState
from lightning_nanguard.integration import patches
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.ranks import Ranks


class LightningCheckpoints:
    """Knows the last checkpoint that was written, and the state of the checkpoint callbacks at that time."""

    def __init__(self, trainer: Trainer, ranks: Ranks, console: Console) -> None:
        self._trainer, self._ranks, self._console = trainer, ranks, console
        self._save = trainer.save_checkpoint
        self.last: str | None = None
        self._save_callback_states()

    def _save_callback_states(self) -> None:
        savers = [saver for saver in self._trainer.checkpoint_callbacks if is_a(saver, "ModelCheckpoint")]
        self._saved_callback_states = [(saver, copy.deepcopy(saver.state_dict())) for saver in savers]

    def written(self, path: str | os.PathLike[str]) -> None:
        self.last = os.fspath(path)
        self._save_callback_states()

    def refuse(self, path: str | os.PathLike[str], state: NonFiniteState) -> None:
        self.forget_unwritten()
        self._console.warn(f"did not write {path}: {wording.listing(state.names)} not finite.")

    def forget_unwritten(self) -> None:
        """`ModelCheckpoint` names a file as its best before writing it. Make it forget one that never was."""
        for saver, state in self._saved_callback_states:
            saver.load_state_dict(copy.deepcopy(state))

    def write_halt(self, path: str) -> str | None:
        """Write a checkpoint on all ranks together. Return its path or, if that fails, the last one written."""
        strategy = self._trainer.strategy
        # Another plugin may write elsewhere or later, and then there would be nothing to rename.
        renames = type(strategy.checkpoint_io).__name__ == "TorchCheckpointIO"
        target = files.partial_name(path) if renames else path
        failures: list[str] = []

        def guarded(action: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            try:
                action(*args, **kwargs)
            except Exception as error:
                failures.append(wording.error_summary(error))

        # A rank that fails to write must still meet the others at the barrier that follows.
        with ExitStack() as stack:
            patches.wrap_checkpoint_write(stack, self._trainer, guarded)
            guarded(self._save, target, weights_only=False)
        failed = self._ranks.any(bool(failures))
        if self._ranks.rank == 0 and renames:
            if not failed:
                guarded(files.rename, target, path)
            guarded(files.remove, target)
        if not self._ranks.any(bool(failures)):
            return path
        self._console.warn(f"could not write {path} ({failures[0] if failures else 'on another rank'}).")
        return self.last
