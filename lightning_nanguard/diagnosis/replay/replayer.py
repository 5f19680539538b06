"""Runs one micro-batch's forward and backward pass again, and says what came out non-finite."""

import math
import textwrap
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_nanguard.diagnosis.replay import sandbox
from lightning_nanguard.diagnosis.replay.mode import NEVER, Deadline, Interruption, ReplayMode, Unrepeatable, Vote
from lightning_nanguard.runtime import containers, internals, precision, results, source, state, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.runner import StepRunner, loss_in
from lightning_nanguard.runtime.state import TrainingState

Part = Literal["loss", "buffer", "gradient", "weight", "output", "error"]


@dataclass(frozen=True)
class Failure:
    """The first thing that was not finite, or the exception that such a value caused."""

    part: Part
    name: str = ""
    error: str = ""


@dataclass
class Result:
    failure: Failure | None = None
    losses: list[float] = field(default_factory=list)
    """Those that backward was called on."""
    output: Any = None
    """What the step returned, under `until_error`."""
    gradient_norms: list[float] = field(default_factory=list)
    """Of each weight after each backward pass, without the loss factor, under `measures_gradients`."""

    @property
    def loss(self) -> float:
        return next(iter(self.losses), 0.0)


class _Finished(Interruption):
    pass


@dataclass(frozen=True)
class Replayer:
    """Runs steps again. The fields from `dtype` on say how a replay differs from the step that it repeats."""

    runner: StepRunner
    loss_factor: float = 1.0
    rewind: Callable[[], AbstractContextManager[None]] = nullcontext
    """Within it, the buffers are as the step found them."""
    deadline: Deadline = NEVER
    vote: Vote | None = None
    """With one, all ranks replay together."""
    errors: set[Hashable] = field(default_factory=set)
    """The signatures of those that have been tied to a non-finite value. They are failures; any other is raised."""
    undone: Collection[str] | None = None
    """The weights that a skip puts back, if that is known."""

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

    @property
    def state(self) -> TrainingState:
        return self.runner.state

    @contextmanager
    def rewound(self, micro_batch: MicroBatch, others: Sequence[object] = ()) -> Iterator[sandbox.ModuleContents]:
        """Within this, the buffers, RNGs and step count are what `micro_batch` met."""
        rngs, position = self.state.rngs(), micro_batch.position
        with self.rewind(), sandbox.isolated(self.state, others) as contents, self.runner.detached(position):
            for module, training in zip(*micro_batch.modes, strict=True):
                module.training = training
            if micro_batch.rng is not None:
                rngs.set(micro_batch.rng)
            if self.seed is not None:
                rngs.seed(self.seed)
            yield contents

    def fails(self, micro_batch: MicroBatch, batch: Any = None) -> bool:
        return self.run(micro_batch, batch=batch).failure is not None

    def run(self, micro_batch: MicroBatch, mode: ReplayMode | None = None, batch: Any = None) -> Result:
        """`mode` sees the ops. With a `batch`, the step gets that in place of its own."""
        self.deadline.check()
        mode = mode or ReplayMode()
        mode.deadline, mode.vote = self.deadline, self.vote
        is_altered = batch is not None or self.dtype or self.seed is not None or self.fp32_modules
        self.runner.last_was_altered = bool(is_altered)
        others = [self.update, SimpleNamespace(held=self.state.optimizer_modules())] if self.update else []
        with self.rewound(micro_batch, others) as contents, ExitStack() as stack:
            if contents.iterator:
                raise Unrepeatable(f"the step was not replayed, since that would take items from `{contents.iterator}`")
            batch = containers.map_tensors(micro_batch.batch if batch is None else batch, tensors.fresh_copy)
            if self.dtype is torch.float32:
                batch = containers.map_tensors(batch, precision.to_float32)
            self._vary(contents, stack)
            if not self.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            elif mode.module_contents is not None:
                for tensor in mode.module_contents.written():
                    contents.before_write(tensor)
            mode.prepare(contents, batch)
            passes, more = _BackwardPasses(self, mode), micro_batch.arguments
            arguments = (_Batches(batch, more),) if micro_batch.iterated else (batch, *more)
            try:
                with suppress(_Finished), nullcontext() if self.compiled else mode:
                    with self.runner.forward_context(), self._other_precision():
                        output = source.as_outermost(self.runner.run, arguments, passes.backward)
                    passes.finish(output)
            except Exception as error:
                if source.signature(error) not in self.errors:
                    raise
                mode.blame_error()
                passes.result.failure = Failure("error", type(error).__name__, _describe(error))
            return passes.result

    def _vary(self, contents: sandbox.ModuleContents, stack: ExitStack) -> None:
        model = self.state.model
        if self.dtype is not None:
            self.runner.drop_own_autocast(stack)
        modules = dict(state.named_modules(model))
        for name in self.fp32_modules:
            precision.run_in_float32(stack, modules[name], self.state.device.type)
        if self.dtype is torch.float32:
            for tensor in (*model.parameters(), *model.buffers()):
                if (wide := precision.to_float32(tensor.data)).dtype is not tensor.dtype:
                    stack.enter_context(tensors.holding(tensor, wide))
        if self.clean_attributes:
            for held in contents.with_nan():
                stack.enter_context(tensors.holding(held, held.detach().masked_fill(held.isnan(), 0)))

    def _other_precision(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype is None else precision.in_other(self.state.device.type, self.dtype)


def _describe(error: BaseException) -> str:
    """Its first line, and where it was raised. Libraries go on to print whole tensors."""
    first = str(error).strip().partition("\n")[0]
    return source.name_error(error) + (f": {textwrap.shorten(first, 200, placeholder=' ...')}" if first else "")


class _BackwardPasses:
    """The backward passes of one replay, and what they found."""

    def __init__(self, replayer: Replayer, mode: ReplayMode) -> None:
        self._how, self._runner, self._mode = replayer, replayer.runner, mode
        self._weights = replayer.state.weights()
        self._bad_buffers = set(tensors.find_nonfinite(replayer.state.buffers()))
        self.result = Result()

    def _check(self, part: Part, named: dict[str, Tensor]) -> None:
        if self.result.failure is not None or self._how.until_error or (self._how.writes and part != "weight"):
            return
        with internals.unseen_by_modes():
            if not (bad := tensors.find_nonfinite(named)):
                return
            self.result.failure = Failure(part, self._mode.blame({name: named[name] for name in bad}))
        if self._how.vote is None:  # Otherwise the other ranks wait for this one's collectives.
            raise _Finished

    def finish(self, output: Any) -> None:
        """Do what the loop does with a step's output."""
        self.result.output = output if self._how.until_error else None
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
        if self._how.update is not None:  # The sandbox has cut its own `step` off, and will put its hooks back.
            vars(self._how.update).update({name: {} for name in vars(self._how.update) if name.endswith("_hooks")})
            source.as_outermost(type(self._how.update).step, self._how.update, lambda: loss)
        self._check("weight", {name: self._weights[name] for name in self._how.writes})

    def check_buffers(self) -> None:
        self._check("buffer", {k: v for k, v in self._runner.state.buffers().items() if k not in self._bad_buffers})

    def backward(self, loss: Tensor, gradient: Tensor | None = None, **options: Any) -> None:
        if not self._how.ignores_loss:
            self._check("loss", {"": loss})
        with internals.unseen_by_modes():
            self.result.losses.append(tensors.values(loss).float().sum().item())
        self.check_buffers()
        if self._how.forward_only and self._runner.automatic:  # A manual step has to go on to its later losses.
            raise _Finished
        if self._how.until_error:
            self._runner.before_backward(loss)
        weights = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        source.as_outermost(self._differentiate, loss, gradient, list(weights.values()), options)
        if not self._how.forward_only:
            self._check("gradient", {name: weight.grad for name, weight in weights.items() if weight.grad is not None})
        if self._how.measures_gradients:
            self.result.gradient_norms += [
                _gradient_norm(weight) / self._how.loss_factor for weight in weights.values()
            ]
        if self._how.max_grad_norm is not None and self.result.failure is None:
            norm = math.hypot(*map(_gradient_norm, weights.values()))
            self.result.failure = Failure("gradient") if norm > self._how.max_grad_norm else None
        if self._how.until_error:  # Some people check for NaN in a hook.
            self._runner.after_backward()

    def _differentiate(self, loss: Tensor, gradient: Tensor | None, weights: list[Tensor], options: Any) -> None:
        scaled = loss * self._how.loss_factor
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
