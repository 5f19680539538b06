"""The parts of a `Loop` that any loop outside Lightning's Trainer needs."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from lightning_nanguard.adapters.plain import internals
from lightning_nanguard.adapters.plain.runner import FunctionRunner
from lightning_nanguard.core import files
from lightning_nanguard.core.console import Console
from lightning_nanguard.runtime.data.tracking import TrackedLoader, Tracker
from lightning_nanguard.runtime.loggers import Board
from lightning_nanguard.runtime.loop import Checkpoints
from lightning_nanguard.runtime.ranks import Ranks
from lightning_nanguard.runtime.state import TrainingState

_LOADERS_KEPT = 4


def ranks_of(runner: FunctionRunner) -> Ranks:
    """All the processes of the default group, if there is one."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
    nodes = size // int(os.environ.get("LOCAL_WORLD_SIZE", size))
    ranks = Ranks(runner.state.wrapped, runner.state.device, rank, size, max(nodes, 1))
    runner.sharded = ranks.sharded
    return ranks


def open_board(stack: ExitStack, log_dir: str, console: Console, writer: Any = None) -> list[Board]:
    """Through `writer`, or else through a new one in `log_dir`."""
    from torch.utils.tensorboard import SummaryWriter  # Only rank 0 needs it.

    with console.attempt(f"write to {log_dir or 'runs'}", "Nothing is logged to TensorBoard."):
        writer = writer or SummaryWriter(log_dir)
        stack.callback(writer.close)
        return [Board("TensorBoard", lambda: writer)]
    return []


class PlainTracker(Tracker):
    def begin_pass(self, loader: Any, number: int | None = None, ahead: int = 0) -> TrackedLoader | None:
        """Call this ahead of iterating over it. `number` tells it from others that give to the same step."""
        if tracked := self._follow(internals.plain_loader(loader), lambda: partial(self._swap_out, number)):
            tracked.begin_anew(ahead)
            self._release(but=list(self._tracked)[-_LOADERS_KEPT:])
        return tracked


class TorchCheckpoints(Checkpoints):
    """Files of `torch.save` in a folder that the user has given. Of a sharded run, only the weights."""

    how_to_resume = 'model.load_state_dict(torch.load({path!r})["model"])'

    def __init__(self, folder: str, state: TrainingState, ranks: Ranks, console: Console, **parts: Any) -> None:
        """`parts` have a `state_dict`."""
        self.folder, self._state, self._ranks, self._console, self._parts = folder, state, ranks, console, parts

    def write(self, name: str, as_last: bool = False) -> str | None:
        path, written = files.join(str(self.folder), f"{name}.ckpt"), None
        with self._console.attempt(f"write {path}"):
            saved = self._gather()
            if self._ranks.rank == 0:
                with files.created(path) as file:
                    torch.save(saved, file)
            written = path
        return self._ranks.broadcast(written)

    def _gather(self) -> dict[str, Any]:
        if not self._ranks.sharded:
            parts = {"model": self._state.model, **self._parts}
            return {key: part.state_dict() for key, part in parts.items() if part is not None}
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict  # It is slow.

        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        return {"model": get_model_state_dict(self._state.wrapped, options=options)}
