"""The halt checkpoint, and the bookkeeping around a checkpoint that must not be written."""

import copy
import os
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.core import files, wording
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.records import TrainingHaltedError
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.loop import Checkpoints
from lightning_nanguard.runtime.patching import Wrapper, nothing, patch
from lightning_nanguard.runtime.ranks import Ranks

_PATHS_KEPT = 100
SAVING_HOOKS = ("on_train_batch_end", "on_train_epoch_end", "on_validation_end", "on_train_end", "on_exception")
_RECORDS = (
    "best_model_path",
    "best_model_score",
    "best_k_models",
    "kth_best_model_path",
    "kth_value",
    "current_score",
    "last_model_path",
    internals.LAST_SAVED,
)
"""What `ModelCheckpoint` changes around a save. A subclass's `state_dict` may fail before its hooks have run."""


class LightningCheckpoints(Checkpoints):
    """Knows the checkpoints that could be resumed, and the state of the checkpoint callbacks at the last write."""

    how_to_resume = "trainer.fit(..., ckpt_path={path!r})"

    def __init__(self, trainer: Trainer, ranks: Ranks, console: Console, history: RunHistory, own: str | None) -> None:
        """`own` is the folder that the user has given the guard, if any."""
        self._trainer, self._ranks, self._console, self._own_folder = trainer, ranks, console, own
        self._save = trainer.save_checkpoint
        self._history = history
        self._resumable: deque[tuple[str, int]] = deque(maxlen=_PATHS_KEPT)
        """Each path, and how many steps had been applied when it was written."""
        self._savers: list[Any] = [saver for saver in trainer.checkpoint_callbacks if is_a(saver, "ModelCheckpoint")]
        self._saver: Any = None
        """The one whose hook is running."""
        self._until_saver_ends = ExitStack()
        self._save_callback_states()

    def _save_callback_states(self) -> None:
        self._saved_callback_states = [(saver, _records(saver)) for saver in self._savers]

    def follow_savers(self, stack: ExitStack) -> None:
        for saver in self._savers:
            patch(stack, saver, partial(self._saver_hook, saver), *SAVING_HOOKS)

    def _saver_hook(self, saver: Any, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        outer, self._saver = self._saver, saver
        try:
            return original(*args, **kwargs)
        finally:
            self._saver = outer
            self._until_saver_ends.close()

    def check_before_saving(self, check: Callable[[], bool]) -> str:
        """Return why not to go on with the save, if `check` has rolled the weights back."""
        try:
            is_stale = not check() and self._would_oust_the_best()
        except TrainingHaltedError:
            self.forget_unwritten()
            raise
        return "its score was that of weights which have just been rolled back" if is_stale else ""

    def _would_oust_the_best(self) -> bool:
        """Whether the save that is under way is for a score, and takes the place of an earlier file."""
        before = next((state for saver, state in self._saved_callback_states if saver is self._saver), None)
        if before is None or self._saver.monitor is None or not before["best_model_path"]:
            return False
        return bool(before["best_k_models"].keys() != self._saver.best_k_models.keys())

    def trust_start(self) -> None:
        if self._trainer.ckpt_path is not None:
            self._resumable.appendleft((os.fspath(self._trainer.ckpt_path), self._history.applied))

    def written(self, path: str | os.PathLike[str], weights_only: bool) -> None:
        self._resumable = deque((each for each in self._resumable if each[0] != os.fspath(path)), _PATHS_KEPT)
        if not weights_only:
            self._resumable.append((os.fspath(path), self._history.applied))
        self._save_callback_states()
        if self._saver is not None:  # It may go on to link to the file.
            self._until_saver_ends.callback(self._save_callback_states)

    def last_resumable(self, broken: bool = False) -> str | None:
        """`broken` says that the weights fail though they are finite, as do those saved since the last update."""
        found, now = None, self._history.applied
        paths = [path for path, applied in self._resumable if not broken or applied < now]
        with suppress(Exception):
            if self._ranks.rank == 0:  # `ModelCheckpoint` may have removed some.
                found = next(filter(files.exists, reversed(paths)), None)
        return self._ranks.broadcast(found)

    def refuse(self, save: Callable[[], None], path: str | os.PathLike[str], why: str) -> None:
        """Go through a save without writing, since the other ranks wait at its barrier."""
        if self._ranks.size > 1:
            with ExitStack() as stack:
                patch(stack, self._trainer.strategy, nothing, "save_checkpoint")
                save()
        self.forget_unwritten()
        if self._saver is not None:  # It goes on as if the file were there.
            self._until_saver_ends.callback(self.forget_unwritten)
            for saver in self._savers:
                patch(self._until_saver_ends, saver, nothing, *internals.AFTER_SAVING)
        self._console.warn(f"did not write {path}: {why}.")

    def forget_unwritten(self) -> None:
        """`ModelCheckpoint` names a file as its best before writing it. Make it forget one that never was."""
        for saver, state in self._saved_callback_states:
            for name, value in state.items():
                setattr(saver, name, copy.copy(value))

    @property
    def folder(self) -> str | None:  # type: ignore[override]
        writers = (saver for saver in self._savers if saver.dirpath and (saver.save_top_k or saver.save_last))
        return next((os.fspath(saver.dirpath) for saver in writers), None)

    def write(self, name: str, as_last: bool = False) -> str | None:
        if (folder := self.folder or self._own_folder) is None:
            return None
        saver, strategy = self._savers[0] if self._savers else ModelCheckpoint, self._trainer.strategy
        # `ckpt_path="last"` takes the newest file whose name begins and ends so.
        path = files.join(folder, f"{saver.CHECKPOINT_NAME_LAST}-" * as_last + name + saver.FILE_EXTENSION)
        plugin: Any = strategy.checkpoint_io
        is_async = is_a(plugin, "AsyncCheckpointIO")
        if is_async:  # It would fail too late to be caught. Its earlier files must also be older than this one.
            with suppress(Exception):
                plugin.teardown()
        # Another plugin may write elsewhere, and then there would be nothing to rename.
        renames = type(plugin.checkpoint_io if is_async else plugin).__name__ == "TorchCheckpointIO"
        target = files.partial_name(path) if renames else path
        failures: list[str] = []

        def guarded(action: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            try:
                action(*args, **kwargs)
            except Exception as error:
                failures.append(wording.error_summary(error))

        # A rank that fails to write must still meet the others at the barrier that follows.
        with ExitStack() as stack:
            patch(stack, self._trainer.strategy, guarded, "save_checkpoint")
            if is_async:
                write = plugin.checkpoint_io.save_checkpoint
                patch(stack, plugin, lambda _, *args, **kwargs: write(*args, **kwargs), "save_checkpoint")
            guarded(self._save, target, weights_only=False)
        failed = self._ranks.any(bool(failures))
        if self._ranks.rank == 0 and renames:
            if not failed:
                guarded(files.rename, target, path)
            guarded(files.remove, target)
        if not self._ranks.any(bool(failures)):
            return path
        self._console.unguarded(name, f"could not write {path} ({failures[0] if failures else 'on another rank'}).")
        return None


def _records(saver: object) -> dict[str, Any]:
    return {name: copy.copy(getattr(saver, name)) for name in _RECORDS}
