"""The guard for a loop that the user has written."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from lightning_nanguard.adapters.guard import Guard
from lightning_nanguard.adapters.plain import internals, misuse
from lightning_nanguard.adapters.plain.following import Followed, Following
from lightning_nanguard.adapters.plain.loop import PlainTracker, TorchCheckpoints, open_board, ranks_of
from lightning_nanguard.adapters.plain.runner import SPREAD, WORDS, FunctionRunner, checked
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.samples import SampleId
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.engine.probes import Clipping
from lightning_nanguard.engine.step import Phase, Step
from lightning_nanguard.runtime.internals import awaits_update, is_a, is_unscaled, unscales_itself, version
from lightning_nanguard.runtime.loggers import Loggers
from lightning_nanguard.runtime.loop import Loop
from lightning_nanguard.runtime.optimizers import parameters_of

T = TypeVar("T")


class NanGuard(Guard):
    """Guards any training loop: it skips bad steps, rolls back a run that has gone NaN, and names the cause.

    Under ``torch.distributed`` every rank has one, and makes the same calls.

    Args:
        model: It may be compiled, or wrapped by DDP, ``fully_shard``, Fabric or Accelerate. For several modules, pass
            an ``nn.ModuleList``. Include any EMA copy or target network, so that a rollback takes it along.
        optimizer: It may be Fabric's or Accelerate's, which bring their own scaler.
        scaler: The ``GradScaler``, if the loss is scaled.
        scheduler: One that follows every update, and that :meth:`step` then steps. A ``ReduceLROnPlateau`` is still
            yours to step.
        max_norm: Clip the gradients to this norm.
        log_dir: For TensorBoard's files and the incidents. By default where ``SummaryWriter`` would write.
        sample_id: As for :class:`NanGuardCallback`.
        keywords: Those of :class:`NanGuardCallback`. Weights are written only if ``dirpath`` is given.

    Raises:
        ValueError: For a value out of range, a parameter that is not the model's, several optimizers, DeepSpeed or XLA.

    Example::

        with NanGuard(model, optimizer, max_norm=1.0) as guard:
            for x, y in guard.follow(loader):
                guard.loss(loss_fn, x, y).backward()
                guard.step()
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        scaler: GradScaler | None = None,
        scheduler: Any = None,
        max_norm: float | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        sample_id: SampleId | None = None,
        **keywords: Any,
    ) -> None:
        misuse.check_arguments(model, optimizer, max_norm)
        self._configure(keywords, sample_id, "NanGuard")
        self._model, self._wrapper, self._optimizer = model, optimizer, internals.plain_optimizer(optimizer)
        self._steps_scaler = scaler is not None and internals.own_scaler(optimizer) is None
        self._scaler = scaler or internals.own_scaler(optimizer)
        self._scheduler, self._max_norm, self._log_dir = scheduler, max_norm, os.fspath(log_dir or "")
        self._steps_scheduler = scheduler is not None and not is_a(scheduler, "ReduceLROnPlateau")
        self._accumulation = getattr(optimizer, "gradient_state", None)
        """Accelerate's, which says whether this batch ends a step."""
        self._tracker = PlainTracker(self._config, self._samples_to_avoid, sample_id)
        self._following = Following(lambda *args: self._tracker.begin_pass(*args) if self._engine else None)
        self._engine: Engine | None = None
        self._versions: list[int] | None = None

    # The run

    def __enter__(self) -> Self:
        if self._engine is not None:
            raise RuntimeError("This NanGuard is already in a `with` block.")
        with ExitStack() as stack:
            runner = self._runner = FunctionRunner(self._model, scaler=self._scaler)
            runner.state.optimizers, runner.state.schedulers = [self._optimizer], [*filter(None, [self._scheduler])]
            console = Console((ranks := ranks_of(runner)).rank == 0)
            boards = open_board(stack, self._log_dir, console) if ranks.rank == 0 and self._policy_type.trains else []
            folder = next((board.log_dir for board in boards), self._log_dir or "runs")
            loggers = Loggers(console, boards)
            self._loop = Loop(
                runner.state, runner, ranks, console, loggers, self._position, lambda: self._step, lambda _: folder
            )
            self._loop.words = WORDS
            if (own := self._config.folder) is not None:
                parts = {"optimizer": self._optimizer, "scheduler": self._scheduler, "scaler": self._scaler}
                self._loop.checkpoints = TorchCheckpoints(own, runner.state, ranks, console, **parts, guard=self)
            stack.callback(self._tracker.close)
            stack.callback(self._stop)
            self._scaling = stack.enter_context(misuse.ScalerWatch(is_on=self._scaler is None))
            self._start()
            self._resources = stack.pop_all()
        return self

    def _start(self) -> None:
        """The first step begins at once, since a loop that never calls `loss` gives no other sign of it."""
        self._stop()
        self._step = self._batch = self._history.steps
        policy = self._policy_type(self._config, self._run)
        engine = self._engine = Engine(self._loop, self._history, policy, lambda each: self.on_incident(None, each))
        engine.errors.can_run_again = False
        self._versions = self._weight_versions()
        self._clipped: list[Tensor] = []
        if isinstance(self._optimizer, LBFGS):
            engine.updates.watch_optimizers()
        try:
            engine.begin_batch()
        except BaseException as error:
            engine.finish(error)
            raise

    def _weight_versions(self) -> list[int]:
        return list(map(version, parameters_of(self._optimizer)))

    def _running(self, method: str) -> Engine:
        if self._engine is None:
            raise RuntimeError(f"Call `guard.{method}` within `with NanGuard(model, optimizer) as guard:`.")
        if self._versions is not None:
            if self._loop.ranks.any(self._versions != self._weight_versions()):  # Weights were loaded in the block.
                self._start()
            self._versions = None
        return self._engine

    def _stop(self) -> None:
        if self._engine is not None:
            self._engine.close()
            self._engine = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        engine = self._engine
        assert engine is not None
        with self._resources:
            try:
                if error is None:
                    self._check(engine, at_end=True)
            except BaseException as failure:
                error = failure
                raise
            finally:
                engine.monitor.write_scalars()
                engine.finish(error)

    def _position(self) -> Position:
        batch_idx = self._following.batch_idx
        return Position(self._batch, self._batch if batch_idx is None else batch_idx, self._following.epoch, self._step)

    # One step

    def follow(self, loader: Iterable[T]) -> Followed[T]:
        """Give the batches of ``loader``, as often as it does, so that a report can name the samples in them."""
        return self._following.follow(loader)

    def loss(self, fn: Callable[..., T], *inputs: Any) -> T:
        """Return ``fn(*inputs)``, and keep both for a replay. Several calls before a step are its micro-batches.

        Args:
            fn: Runs the forward pass. It returns the loss, a tuple that begins with it or a dict with a ``"loss"``.
            inputs: All of the batch that ``fn`` uses, the labels too.
        """
        if not torch.is_grad_enabled():
            return fn(*inputs)
        if self._versions is not None:  # At the first step.
            misuse.check_inputs(inputs)
        engine = self._running("loss")
        if engine.step.phase is Phase.OPEN and engine.step.losses:
            engine.end_batch()
            self._batch += 1
        if not engine.step.in_batch:
            engine.begin_batch()
        self._runner.note_autocast()
        source = self._following.claim()
        # A `partial` keeps what `fn` holds out of a saved reproduction.
        engine.record((inputs[0], partial(fn)) if len(inputs) == 1 else (inputs, partial(fn), SPREAD), source)
        output: T = engine.errors.run(fn, *inputs)
        engine.before_backward(checked(output))
        return output

    def step(self, update: Callable[[], object] | None = None) -> bool:
        """Judge the gradients. If they are sound, unscale, clip, update, and step the scaler and the scheduler.

        It then clears the gradients. It waits for the device once, and may roll the model back.

        Args:
            update: Called in place of the unscaling, clipping and updating.

        Returns:
            Whether the update was applied.

        Raises:
            TrainingHaltedError: If the run cannot be saved. The model then holds its best weights.
        """
        engine = self._running("step")
        if self._accumulation is not None and not self._accumulation.sync_gradients:
            return False
        self._scaling.check()
        if not engine.step.in_batch:
            engine.begin_batch()
        engine.after_backward()
        if update is not None and isinstance(self._optimizer, LBFGS):  # Each call of its closure is judged.
            update()
        else:
            engine.updates.run(self._optimizer, partial(self._update, engine, update))
        if self._steps_scheduler:
            self._scheduler.step()
        step = self._end_step(engine)
        if not step.micro_batches:
            engine.begin_batch()
        return bool(step.updates) and not (step.reading is not None and step.reading.skipped_by_scaler)

    def _end_step(self, engine: Engine) -> Step:
        self._optimizer.zero_grad()
        self._following.has_stepped = True
        step = engine.end_batch()
        self._step, self._batch = self._step + 1, self._batch + 1
        return step

    def _update(self, engine: Engine, update: Callable[[], object] | None, closure: object) -> None:
        optimizer, scaler, clipping = self._optimizer, self._loop.state.scaler, None
        if update is None and self._max_norm is not None:
            clipping = Clipping(partial(self._clip, self._max_norm), self._max_norm)
        unscales = update is None and (clipping is not None or not unscales_itself(optimizer))
        if scaler is not None and unscales and not is_unscaled(scaler, optimizer):
            scaler.unscale_(optimizer)
        engine.updates.judge(optimizer, clipping)
        if update is not None:
            update()
        elif scaler is not None and self._steps_scaler:
            scaler.step(optimizer)
        else:
            self._wrapper.step()
        if scaler is not None and awaits_update(scaler):
            scaler.update()

    def _clip(self, max_norm: float) -> None:
        """In the model's order, which the rounding of the norm depends on."""
        state, weights = self._loop.state, parameters_of(self._optimizer)
        if len(weights) != len(self._clipped):
            own = set(map(id, weights))
            self._clipped = [weight for weight in state.weights().values() if id(weight) in own]
        getattr(state.wrapped, "clip_grad_norm_", partial(nn.utils.clip_grad_norm_, self._clipped))(max_norm)

    # Between steps

    def check(self) -> None:
        """Make sure that the weights are sound, before you save or evaluate them. It waits for the device.

        Every rank has to call it, also where only rank 0 saves.

        Raises:
            TrainingHaltedError: If they are not, and a rollback cannot mend that.
        """
        if self._engine is not None:
            self._check(self._running("check"), at_end=False)

    def _check(self, engine: Engine, at_end: bool) -> None:
        if was_waiting := engine.step.in_batch and not engine.step.losses:
            engine.close_step()
        engine.check(at_end)
        if was_waiting and not at_end:
            engine.begin_batch()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from what :meth:`state_dict` gave."""
        self._load(state_dict)
        if self._engine is not None:
            self._start()
