"""The parts of a `Loop` that any loop outside Lightning's Trainer needs."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_nanguard.adapters.plain import internals
from lightning_nanguard.adapters.plain.runner import FunctionRunner
from lightning_nanguard.core import files
from lightning_nanguard.core.config import Config
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.samples import BadSamples, SampleId
from lightning_nanguard.runtime.data.tracking import TrackedLoader, swap_out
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


class Tracker:
    """Knows the latest loaders, so that it can tell which samples a batch holds, and swap out those to `avoid`."""

    def __init__(self, config: Config, avoid: Callable[[], BadSamples | None], sample_id: SampleId | None) -> None:
        self._is_on, self._sample_id, self._console = config.diagnose, sample_id, Console(speaks=True)
        self._swap_out = partial(swap_out, avoid, config.on_bad_samples == "auto", self._console)
        self._tracked: dict[int, TrackedLoader] = {}

    def begin_pass(self, loader: Any, number: int | None = None, ahead: int = 0) -> TrackedLoader | None:
        """Call this ahead of iterating over it. `number` tells it from others that give to the same step."""
        if not (self._is_on and isinstance(loader := internals.plain_loader(loader), DataLoader)):
            return None
        with self._console.attempt("follow a loader", "Its bad samples are not named."):
            if len(self._tracked) >= _LOADERS_KEPT and id(loader) not in self._tracked:
                self._tracked.pop(next(iter(self._tracked))).close()
            if id(loader) not in self._tracked:
                self._tracked[id(loader)] = TrackedLoader(
                    loader, lambda: partial(self._swap_out, number), self._sample_id
                )
            self._tracked[id(loader)].begin_anew(ahead)
        return self._tracked.get(id(loader))

    def close(self) -> None:
        while self._tracked:
            self._tracked.popitem()[1].close()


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
