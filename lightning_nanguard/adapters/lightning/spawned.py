"""Under `ddp_spawn` and `ddp_fork` a copy of the guard does the work, and Lightning brings back no callback's state."""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_nanguard.core.console import Console
from lightning_nanguard.runtime.internals import is_a


def new_path(guard: object) -> str:
    """For the file in which its copy will leave its state."""
    path = str(Path(tempfile.gettempdir(), f"nanguard-{os.getpid()}-{uuid.uuid4().hex}.pt"))
    weakref.finalize(guard, collect, path)
    return path


def leave(trainer: Trainer, path: str, guard: Any) -> None:
    if path and trainer.local_rank == 0 and is_a(trainer.strategy.launcher, "_MultiProcessingLauncher"):
        with Console(speaks=True).attempt("bring the guard's counts back to the main process", ""):
            torch.save(guard.state_dict(), path)


def collect(path: str) -> dict[str, Any] | None:
    """In the process that made the guard, take the state that has been left, if any."""
    if f"nanguard-{os.getpid()}-" not in path or not os.path.exists(path):
        return None
    state: dict[str, Any] = torch.load(path, weights_only=True)
    os.remove(path)
    return state
