"""The micro-batches of the current step, kept by reference so that a fault can be traced to one of them."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanguard.runtime import batches, compat, tensors
from lightning_nanguard.runtime.rngs import Rngs, RngState

MAX_MICRO_BATCHES = 256


@dataclass(slots=True)
class MicroBatch:
    """One call of `training_step`, with what it takes to repeat it."""

    total_batch_idx: int
    batch_idx: int
    epoch: int
    global_step: int
    batch: Any = None
    """With `dataloader_iter`, the list of batches that the step drew."""
    arguments: tuple[Any, ...] = ()
    """The step's other arguments. With `dataloader_iter`, the indices that came with each batch."""
    iterated: bool = False
    rng: RngState | None = None
    versions: list[tuple[Tensor, int]] = field(default_factory=list)

    @property
    def position(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("total_batch_idx", "batch_idx", "epoch", "global_step")}

    @property
    def edited(self) -> bool:
        """Whether the step changed the tensors that were kept."""
        return any(compat.version(tensor) != version for tensor, version in self.versions)


class Recorder:
    """Keeps the arguments of each `training_step` until the optimizer step is over."""

    def __init__(self, trainer: Trainer, for_replay: bool) -> None:
        self._trainer = trainer
        self._for_replay = for_replay
        self._harmless_fields: set[str] = set()
        self._learns = True
        self._copies = False
        self.micro_batches: deque[MicroBatch] = deque(maxlen=MAX_MICRO_BATCHES)
        self.refresh()

    def refresh(self) -> None:
        model = self._trainer.lightning_module
        self._rngs = Rngs(model, self._trainer.strategy.root_device)
        self._counter = compat.step_counter(self._trainer)

    def training_step(self, original: Callable[..., Any], batch: Any, *arguments: Any) -> Any:
        """Wraps `Strategy.training_step`, which comes after every hook that could change the batch or the RNGs."""
        loop = self._trainer.fit_loop
        position = (loop.total_batch_idx, loop.batch_idx, self._trainer.current_epoch, self._counter.completed)
        kept = MicroBatch(*position, arguments=arguments)
        if self.micro_batches and self.micro_batches[-1].total_batch_idx == kept.total_batch_idx:
            self.micro_batches.pop()  # LBFGS calls the step again and again.
        self.micro_batches.append(kept)
        if self._for_replay:
            kept.rng = self._rngs.get()
        if hasattr(type(batch), "fetched"):
            kept.batch, kept.iterated = [], True
            return original(_RecordingIterator(batch, kept, self), *arguments)
        kept.batch = self.keep(batch, kept)
        return original(batch, *arguments)

    def keep(self, batch: Any, micro_batch: MicroBatch) -> Any:
        """Copy the containers, since steps pop from them, and the tensors too once a step has edited one."""

        def note(tensor: Tensor) -> Tensor:
            micro_batch.versions.append((tensor, compat.version(tensor)))
            return tensor

        return batches.map_tensors(batch, (lambda tensor: tensor.detach().clone()) if self._copies else note)

    def find(self, total_batch_idx: int | None) -> MicroBatch | None:
        return next((kept for kept in self.micro_batches if kept.total_batch_idx == total_batch_idx), None)

    def nonfinite_fields(self) -> list[str]:
        """The fields of the step's batches that hold NaN or Inf, but for masks and such that healthy ones hold too."""
        found: dict[str, None] = {}
        for kept in self.micro_batches:
            edited = {id(tensor) for tensor, version in kept.versions if compat.version(tensor) != version}
            fields = {name: tensor for name, tensor in batches.named_tensors(kept.batch) if id(tensor) not in edited}
            for name in tensors.find_nonfinite(fields):
                if name not in self._harmless_fields or not tensors.values(fields[name]).isfinite().any():
                    found[name] = None
        self._learns |= bool(found)  # The next healthy step shows whether these are harmless.
        return list(found)

    def end_step(self, healthy: bool) -> None:
        if healthy and self._learns:
            self._harmless_fields.update(self.nonfinite_fields())
            self._learns = False
        for kept in self.micro_batches:
            self._copies = self._copies or kept.edited
        self.micro_batches.clear()


class _RecordingIterator(Iterator[Any]):
    """Stands in for `dataloader_iter`."""

    def __init__(self, source: Any, micro_batch: MicroBatch, recorder: Recorder) -> None:
        self._source, self._micro_batch, self._recorder = source, micro_batch, recorder

    def __next__(self) -> Any:
        batch, *indices = item = next(self._source)
        self._micro_batch.batch.append(self._recorder.keep(batch, self._micro_batch))
        self._micro_batch.arguments += (tuple(indices),)
        return item

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)
