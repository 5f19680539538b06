"""Runs one micro-batch's forward and backward pass again, and says what came out non-finite."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.diagnosis.replay import sandbox
from lightning_nanguard.diagnosis.replay.errors import Signature, describe, signature
from lightning_nanguard.diagnosis.replay.mode import Interruption, ReplayMode, Unrepeatable
from lightning_nanguard.runtime import containers, internals, precision, results, source, state, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.rngs import Rngs
from lightning_nanguard.runtime.runner import StepRunner, loss_in

Part = Literal["loss", "buffer", "gradient", "weight", "output", "error"]


@dataclass(frozen=True)
class Failure:
    """The first thing that was not finite, or the exception that such a value caused."""

    part: Part
    name: str = ""
    error: str = ""


@dataclass(frozen=True)
class Result:
    failure: Failure | None
    loss: float
    """The first that backward was called on."""
    output: Any = None
    """What the step returned, under `until_error`."""
    has_communicated: bool = False
    """Whether on several ranks it would have, by a backward pass or a synchronized `log`."""
    gradient_norms: tuple[float, ...] = ()
    """Of each weight after each backward pass, without the loss factor, under `measures_gradients`."""


@dataclass(frozen=True)
class Variation:
    """How a replay differs from the step that it repeats."""

    batch: Any = None
    dtype: torch.dtype | None = None
    """fp32 turns autocast off and widens half weights; bf16 becomes autocast's dtype."""
    fp32_modules: Sequence[str] = ()
    seed: int | None = None
    forward_only: bool = False
    max_grad_norm: float | None = None
    """A finite gradient above this fails too."""
    clean_attributes: bool = False
    """Zero the NaNs that modules hold."""
    until_error: bool = False
    """Go on past a non-finite loss or gradient."""
    compiled: bool = False
    """Run it as the loop did, unseen by the mode. That has to have seen one replay, to know what the step writes to."""
    measures_gradients: bool = False
    ignores_loss: bool = False
    """Only buffers and gradients can fail."""
    writes: Sequence[str] = ()
    """Only these weights can fail, once the step is over."""
    update: Optimizer | None = None
    """With `writes`, end the step with this optimizer's update."""


class _Finished(Interruption):
    pass


class Replayer:
    """Within `rewind`, the buffers are as the step found them. Backward gets the loss times `loss_factor`.

    `errors` are those that have been tied to a non-finite value. They count as failures, and any other is raised.
    `undone` names the weights that a skip puts back, if that is known.
    """

    def __init__(
        self,
        runner: StepRunner,
        loss_factor: float,
        rewind: Callable[[], AbstractContextManager[None]] = nullcontext,
        errors: set[Signature] | None = None,
        undone: Collection[str] | None = None,
    ) -> None:
        self.runner, self.loss_factor, self._rewind, self.undone = runner, loss_factor, rewind, undone
        self.last_was_altered = False
        """Whether the latest replay had another batch, precision or seed than the step."""
        self.errors = set() if errors is None else errors
        self.model, self.device = runner.state.model, runner.state.device
        self._rngs = Rngs(self.model, self.device)

    @property
    def may_replay(self) -> bool:
        """A test or predict step often writes its results out, so it is never called again."""
        return self.runner.stage in ("train", "validate")

    @contextmanager
    def rewound(self, micro_batch: MicroBatch, others: Sequence[object] = ()) -> Iterator[sandbox.ModuleContents]:
        """Within this, the buffers, RNGs and step count are what `micro_batch` met."""
        with (
            self._rewind(),
            sandbox.isolated(self.runner.state, self._rngs, others) as contents,
            self.runner.detached(micro_batch.position),
        ):
            for module, training in zip(*micro_batch.modes, strict=True):
                module.training = training
            if micro_batch.rng is not None:
                self._rngs.set(micro_batch.rng)
            yield contents

    def run(self, micro_batch: MicroBatch, mode: ReplayMode, change: Variation | None = None) -> Result:
        mode.deadline.check()
        change = change or Variation()
        self.last_was_altered = change.batch is not None or (change.dtype, change.seed) != (None, None)
        self.last_was_altered |= bool(change.fp32_modules)
        others = [change.update, SimpleNamespace(held=self.runner.state.optimizer_modules())] if change.update else []
        with self.rewound(micro_batch, others) as contents, ExitStack() as stack:
            if contents.iterator:
                raise Unrepeatable(f"the step was not replayed, since that would take items from `{contents.iterator}`")
            batch = containers.map_tensors(
                micro_batch.batch if change.batch is None else change.batch, tensors.fresh_copy
            )
            if change.dtype is torch.float32:
                batch = containers.map_tensors(batch, precision.to_float32)
            self._vary(change, contents, stack)
            if not change.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            elif mode.module_contents is not None:
                contents.expect_writes_of(mode.module_contents)
            mode.prepare(contents, batch)
            passes, output = _BackwardPasses(self, mode, change), None
            more = micro_batch.arguments
            arguments = (_Batches(batch, more),) if micro_batch.iterated else (batch, *more)
            try:
                with suppress(_Finished), nullcontext() if change.compiled else mode:
                    with self.runner.forward_context(), self._other_precision(change.dtype):
                        output = source.as_outermost(self.runner.run, arguments, passes.backward)
                    passes.finish(output)
            except Exception as error:
                if signature(error) not in self.errors:
                    raise
                mode.blame_error()
                passes.failure = Failure("error", type(error).__name__, describe(error))
            has_communicated = bool(passes.losses) or self.runner.has_synchronized
            kept = output if change.until_error else None
            norms = tuple(passes.gradient_norms)
            return Result(passes.failure, next(iter(passes.losses), 0.0), kept, has_communicated, norms)

    def _vary(self, change: Variation, contents: sandbox.ModuleContents, stack: ExitStack) -> None:
        if change.seed is not None:
            self._rngs.seed(change.seed)
        if change.dtype is not None:
            self.runner.drop_own_autocast(stack)
        modules = dict(state.named_modules(self.model))
        for name in change.fp32_modules:
            precision.run_in_float32(stack, modules[name], self.device.type)
        if change.dtype is torch.float32:
            for tensor in (*self.model.parameters(), *self.model.buffers()):
                if (wide := precision.to_float32(tensor.data)).dtype is not tensor.dtype:
                    stack.enter_context(tensors.holding(tensor, wide))
        if change.clean_attributes:
            for held in contents.with_nan():
                stack.enter_context(tensors.holding(held, held.detach().masked_fill(held.isnan(), 0)))

    @contextmanager
    def _other_precision(self, dtype: torch.dtype | None) -> Iterator[None]:
        if dtype is None:
            yield
            return
        with precision.default_dtype(torch.float32), precision.without_fp8():
            autocasts = dtype is not torch.float32
            with torch.autocast(self.device.type, dtype if autocasts else None, enabled=autocasts, cache_enabled=False):
                yield


class _BackwardPasses:
    """The backward passes of one replay, and what they found."""

    def __init__(self, replayer: Replayer, mode: ReplayMode, change: Variation) -> None:
        self._runner, self._factor, self._mode = replayer.runner, replayer.loss_factor, mode
        self._weights = self._runner.state.weights()
        self._forward_only, self._until_error = change.forward_only and self._runner.automatic, change.until_error
        self._max_grad_norm, self._ignores_loss = change.max_grad_norm, change.ignores_loss
        self._ignores_gradients = change.forward_only  # A manual step has to go on to its later losses.
        self._writes, self._update = change.writes, change.update
        self._bad_buffers = set(tensors.find_nonfinite(self._runner.state.buffers()))
        self.failure: Failure | None = None
        self.losses: list[float] = []
        self._measures_gradients = change.measures_gradients
        self.gradient_norms: list[float] = []

    def _check(self, part: Part, named: dict[str, Tensor]) -> None:
        if self.failure is not None or self._until_error or (self._writes and part != "weight"):
            return
        with internals.unseen_by_modes():
            if not (bad := tensors.find_nonfinite(named)):
                return
            self.failure = Failure(part, self._mode.blame({name: named[name] for name in bad}))
        if not self._mode.communicates:  # Otherwise the other ranks wait for this one's collectives.
            raise _Finished

    def finish(self, output: Any) -> None:
        """Do what the loop does with a step's output."""
        if self._runner.stage != "train":
            with internals.unseen_by_modes():
                bad = results.find_bad(output)
            self._check("output", {name: output[name] for name in bad})
            return
        loss = loss_in(output)
        if self._runner.automatic and loss is not None:
            with torch.autocast(self._runner.state.device.type, enabled=False):
                self.backward(loss)
        self.check_buffers()
        if self._update is not None:  # The sandbox has cut its own `step` off, and will put its hooks back.
            vars(self._update).update({name: {} for name in vars(self._update) if name.endswith("_hooks")})
            source.as_outermost(type(self._update).step, self._update, lambda: loss)
        self._check("weight", {name: self._weights[name] for name in self._writes})

    def check_buffers(self) -> None:
        self._check("buffer", {k: v for k, v in self._runner.state.buffers().items() if k not in self._bad_buffers})

    def backward(self, loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        if not self._ignores_loss:
            self._check("loss", {"": loss})
        with internals.unseen_by_modes():
            self.losses.append(tensors.values(loss).float().sum().item())
        self.check_buffers()
        if self._forward_only:
            raise _Finished
        if self._until_error:
            self._runner.before_backward(loss)
        weights = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        source.as_outermost(self._differentiate, loss, gradient, list(weights.values()), options)
        if not self._ignores_gradients:
            self._check("gradient", {name: weight.grad for name, weight in weights.items() if weight.grad is not None})
        if self._measures_gradients:
            self.gradient_norms += [_gradient_norm(weight) / self._factor for weight in weights.values()]
        if self._max_grad_norm is not None and self.failure is None:
            norm = math.hypot(*map(_gradient_norm, weights.values()))
            self.failure = Failure("gradient") if norm > self._max_grad_norm else None
        if self._until_error:  # Some people check for NaN in a hook.
            self._runner.after_backward()

    def _differentiate(self, loss: Tensor, gradient: Tensor | None, weights: list[Tensor], options: Any) -> None:
        scaled = loss * self._factor
        if self._runner.sharded or _has_reentrant_checkpoint(scaled):
            scaled.backward(gradient, **options)
            return
        # This passes by DDP's hooks, and by any that would step an optimizer.
        inputs = options.pop("inputs", None)
        targets = weights if inputs is None else containers.tensors_in(inputs)
        found = torch.autograd.grad(scaled, targets, gradient, allow_unused=True, **options)
        for target, more in zip(targets, found, strict=True):
            if more is not None:
                target.grad = more if target.grad is None else target.grad + more


def _gradient_norm(weight: Tensor) -> float:
    with internals.unseen_by_modes():
        return 0.0 if weight.grad is None else float(torch.linalg.vector_norm(tensors.values(weight.grad).float()))


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if "Checkpoint" in (internals.custom_function_name(node) or ""):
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
