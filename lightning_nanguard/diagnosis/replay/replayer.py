"""Runs one micro-batch's forward and backward pass again, and says what came out non-finite."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_nanguard.diagnosis.replay import sandbox
from lightning_nanguard.diagnosis.replay.mode import Interruption, Watchdog
from lightning_nanguard.diagnosis.trace.origins import Taint
from lightning_nanguard.diagnosis.trace.tracer import Tracer
from lightning_nanguard.runtime import batches, compat, compat_fsdp, precision, shadow, state, tensors
from lightning_nanguard.runtime.capture import MicroBatch
from lightning_nanguard.runtime.rngs import Rngs


@dataclass(frozen=True)
class Failure:
    """The first thing that was not finite."""

    part: Literal["loss", "buffer", "gradient"]
    name: str = ""
    taint: Taint | None = None


@dataclass(frozen=True)
class Variation:
    """How a replay differs from the step that it repeats."""

    batch: Any = None
    dtype: torch.dtype | None = None
    """fp32 turns autocast off and widens half weights; bf16 becomes autocast's dtype."""
    fp32_modules: Sequence[str] = ()
    seed: int | None = None
    forward_only: bool = False
    clean_attributes: bool = False
    """Zero the NaNs that modules hold."""


class _Over(Interruption):
    pass


class Replayer:
    def __init__(
        self,
        trainer: Trainer,
        *,
        forward_context: Callable[[], AbstractContextManager[Any]],
        rewind: Callable[[], None],
        loss_factor: float,
        sharded: bool = False,
    ) -> None:
        self.trainer = trainer
        self.model = trainer.lightning_module
        self._forward_context = forward_context
        self._rewind = rewind
        self.loss_factor = loss_factor
        self._sharded = sharded
        self.device = self.model.device
        self._rngs = Rngs(self.model, self.device)
        with forward_context():
            autocasts = torch.is_autocast_enabled(self.device.type)
            self.autocast_dtype = torch.get_autocast_dtype(self.device.type) if autocasts else None
            self.default_dtype = torch.get_default_dtype()

    @contextmanager
    def rewound(self, micro_batch: MicroBatch) -> Iterator[sandbox.Holdings]:
        """Within this, the buffers, RNGs and step count are what `micro_batch` met."""
        position = compat.at_position(self.trainer, **micro_batch.position)
        with sandbox.isolated(self.trainer, self._rngs) as holdings, position:
            self._rewind()
            compat.set_current_hook(self.model, "training_step")
            compat.untoggle(self.model)
            if micro_batch.rng is not None:
                self._rngs.set(micro_batch.rng)
            yield holdings

    def run(self, micro_batch: MicroBatch, mode: Watchdog, change: Variation | None = None) -> Failure | None:
        change = change or Variation()
        with self.rewound(micro_batch) as holdings, ExitStack() as stack:
            batch = batches.map_tensors(micro_batch.batch if change.batch is None else change.batch, _fresh)
            if change.dtype is torch.float32:
                batch = batches.map_tensors(batch, precision.to_float32)
            self._vary(change, holdings, stack)
            mode.prepare(holdings, batch)
            attempt = _Attempt(self, mode, change.forward_only, runs_to_end=mode.communicates, sharded=self._sharded)
            stack.enter_context(shadow.replaced(self.trainer.strategy, "backward", attempt.manual_backward))
            arguments = (
                (_Batches(batch, micro_batch.arguments),) if micro_batch.iterated else (batch, *micro_batch.arguments)
            )
            if self._sharded:
                stack.push(self._abandon_on_error)
            with suppress(_Over), mode:
                with self._forward_context(), self._other_precision(change.dtype):
                    output = self._training_step(*arguments)
                loss = output.get("loss") if hasattr(output, "get") else output
                if self.model.automatic_optimization and loss is not None:
                    with torch.autocast(self.device.type, enabled=False):
                        attempt.backward(loss)
                attempt.check_buffers()
            return attempt.failure

    def _abandon_on_error(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None and self.trainer.model is not None:
            compat_fsdp.abandon_step(self.trainer.model)

    def _training_step(self, *arguments: Any) -> Any:
        """Pass by DDP's wrapper, which would communicate, but not by FSDP's, which gathers the weights."""
        strategy = self.trainer.strategy
        if self._sharded:
            return type(strategy).training_step(strategy, *arguments)
        return self.model.training_step(*arguments)

    def _vary(self, change: Variation, holdings: sandbox.Holdings, stack: ExitStack) -> None:
        if change.seed is not None:
            self._rngs.seed(change.seed)
        modules = dict(state.named_modules(self.model))
        for name in change.fp32_modules:
            stack.enter_context(precision.kept_in_float32(modules[name], self.device.type))
        if change.dtype is torch.float32:
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                if (wide := precision.to_float32(tensor.data)).dtype is not tensor.dtype:
                    stack.enter_context(state.holding(tensor, wide))
        if change.clean_attributes:
            for held in holdings.with_nan():
                stack.enter_context(state.holding(held, held.detach().masked_fill(held.isnan(), 0)))

    @contextmanager
    def _other_precision(self, dtype: torch.dtype | None) -> Iterator[None]:
        if dtype is None:
            yield
            return
        with precision.default_dtype(torch.float32):
            autocasts = dtype is not torch.float32
            with torch.autocast(self.device.type, dtype if autocasts else None, enabled=autocasts, cache_enabled=False):
                yield


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


class _Attempt:
    """The backward passes of one replay, and what they found."""

    def __init__(
        self, replayer: Replayer, mode: Watchdog, forward_only: bool, runs_to_end: bool, sharded: bool
    ) -> None:
        self._model, self._factor = replayer.model, replayer.loss_factor
        self._weights = state.named_weights(replayer.trainer)
        self._mode = mode
        self._forward_only = forward_only and self._model.automatic_optimization
        self._runs_to_end, self._sharded = runs_to_end, sharded
        self._bad_buffers = set(tensors.find_nonfinite(state.buffers(self._model)))
        self.failure: Failure | None = None

    def _check(self, part: Literal["loss", "buffer", "gradient"], named: dict[str, Tensor]) -> None:
        if self.failure is not None:
            return
        with compat.unseen_by_modes():
            bad = tensors.find_nonfinite(named)
            if not bad:
                return
            self.failure = Failure(part, bad[0])
            if isinstance(tracer := self._mode, Tracer):
                found = [Failure(part, name, tracer.taint_of(named[name])) for name in bad]
                self.failure = min(found, key=_earliest_computed)
        if not self._runs_to_end:
            raise _Over

    def check_buffers(self) -> None:
        self._check("buffer", {k: v for k, v in state.buffers(self._model).items() if k not in self._bad_buffers})

    def manual_backward(self, loss: Tensor, optimizer: Any, gradient: Tensor | None = None, **options: Any) -> None:
        self.backward(loss, gradient, **options)

    def backward(self, loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        self._check("loss", {"": loss})
        self.check_buffers()
        if self._forward_only:
            raise _Over
        weights = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        scaled = loss * self._factor
        if self._sharded or _has_reentrant_checkpoint(scaled):
            scaled.backward(gradient, **options)
        else:  # This passes by DDP's hooks, and by any that would step an optimizer.
            inputs = options.pop("inputs", None)
            targets = list(weights.values() if inputs is None else [inputs] if isinstance(inputs, Tensor) else inputs)
            found = torch.autograd.grad(scaled, targets, gradient, allow_unused=True, **options)
            for target, more in zip(targets, found, strict=True):
                if more is not None:
                    target.grad = more if target.grad is None else target.grad + more
        self._check("gradient", {name: weight.grad for name, weight in weights.items() if weight.grad is not None})


def _earliest_computed(failure: Failure) -> tuple[bool, int]:
    assert failure.taint is not None
    origin = failure.taint.origin
    return origin.source in ("remote", "constant"), origin.order


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if "Checkpoint" in (compat.custom_function_name(node) or ""):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


class _Batches(Iterator[Any]):
    """Stands in for `dataloader_iter`, with the batches that the step drew from it."""

    def __init__(self, drawn: list[Any], indices: Sequence[Sequence[int]]) -> None:
        self._items = [(batch, *where) for batch, where in zip(drawn, indices, strict=True)]
        self.length = len(self._items)
        self.fetched = 0

    @property
    def done(self) -> bool:
        return self.fetched == self.length

    def __next__(self) -> Any:
        if self.done:
            raise StopIteration
        self.fetched += 1
        return self._items[self.fetched - 1]
