"""Translates Hugging Face's `Trainer` for the engine. It has no hook that gets the batch or comes ahead of clipping.

So this stands in for some of its methods while it trains. Those that are private are named at the top, and
`tests/adapters/test_transformers.py` runs into each.
"""

import json
import math
import os
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_nanguard.adapters.guard import Guard
from lightning_nanguard.adapters.plain import internals, misuse
from lightning_nanguard.adapters.plain.loop import PlainTracker, open_board, ranks_of
from lightning_nanguard.adapters.plain.runner import WORDS, FunctionRunner
from lightning_nanguard.core import config, files
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.records import Incident
from lightning_nanguard.core.samples import SampleId
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.diagnosis.replay.sandbox import ModuleContents, is_replaying
from lightning_nanguard.engine.engine import Engine
from lightning_nanguard.engine.probes import Clipping
from lightning_nanguard.runtime.data.loaders import Source
from lightning_nanguard.runtime.data.tracking import TrackedLoader
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.loggers import Logger, Loggers
from lightning_nanguard.runtime.loop import Checkpoints, Loop
from lightning_nanguard.runtime.patching import Patch, Wrapper, nothing, patch
from lightning_nanguard.runtime.state import LoggedValues

_AFTER_STEP = "_maybe_log_save_evaluate"
_SAVE, _SAVE_STATE, _LOAD_STATE = "_save_checkpoint", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"

_METRICS = "_metrics"
"""Where TRL's trainers gather what they log."""

_STATE_FILE = "nanguard.json"
_OWN_FOLDER = "_nanguard"
"""`push_to_hub` leaves out what begins with an underscore, and incidents may name samples."""
_MAX_STATE_BYTES = 200_000_000
_WORDS = WORDS | {
    "`gradient_clip_val`": "`max_grad_norm`",
    '`precision="bf16-mixed"`': "`bf16=True`",
    "did not come from `self.manual_backward`": "did not come from `compute_loss`",
    "a replay runs no hooks, and": "a replay runs no callbacks, and",
}


def guard_trainer(
    trainer: Any, path: str | os.PathLike[str] | None = None, *, sample_id: SampleId | None = None, **keywords: Any
) -> "TrainerGuard":
    """Guard every ``trainer.train()`` of a Hugging Face ``Trainer``. Each step waits for the device once.

    Args:
        trainer: The ``Trainer``, or an instance of a subclass such as TRL's ``SFTTrainer``.
        path: A YAML file with keywords.
        sample_id: As for :class:`NanGuardCallback`.
        keywords: Those of :class:`NanGuardCallback`. They win over the file.

    Returns:
        The guard, with the callback's ``stats``, ``incidents`` and ``on_incident``.

    Raises:
        ValueError: For a value out of range, DeepSpeed or XLA.
    """
    if not hasattr(trainer, _AFTER_STEP):
        raise TypeError(
            f"`guard_trainer` takes a Hugging Face Trainer, got a {type(trainer).__module__}.{type(trainer).__name__}."
            " Lightning's takes `callbacks=[NanGuardCallback()]`, and a plain loop `NanGuard(model, optimizer)`."
        )
    misuse.refuse_unsupported("`guard_trainer`", trainer.model, trainer.is_deepspeed_enabled)
    return TrainerGuard(trainer, (config.read_yaml(path) if path else {}) | keywords, sample_id)


class TrainerGuard(Guard):
    def __init__(self, trainer: Any, keywords: dict[str, Any], sample_id: SampleId | None) -> None:
        self._configure(keywords, sample_id, "guard_trainer")
        self._trainer, self._tracker = trainer, PlainTracker(self._config, self._samples_to_avoid, sample_id)
        self._engine: Engine | None = None
        self._tracked: TrackedLoader | None = None
        self._until_step_ends = ExitStack()
        self._at = Position(0, 0, 0, 0)
        if isinstance(earlier := vars(trainer).get("train"), Patch):  # As when a notebook's cell is run again.
            earlier.remove()
        patch(ExitStack(), trainer, self._train, "train")

    def _train(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._reset()
        with ExitStack() as self._resources:
            self._resources.callback(self._tracker.close)
            stand_in = partial(patch, self._resources, trainer)
            stand_in(self._track, "get_train_dataloader")
            if hasattr(trainer, "get_resumed_dataloader"):  # It gives the rest of one epoch.
                stand_in(lambda get, *args, **kwargs: self._begin_pass(get(*args, **kwargs)), "get_resumed_dataloader")
            stand_in(self._training_step, "training_step")
            stand_in(self._compute_loss, "compute_loss")
            stand_in(self._after_step, _AFTER_STEP)
            stand_in(self._save_state, _SAVE_STATE)
            stand_in(self._load_state, _LOAD_STATE)
            self._resources.push(lambda kind, error, traceback: self._finish(error))
            return original(*args, **kwargs)

    def _finish(self, error: BaseException | None) -> None:
        engine, self._engine = self._engine, None
        self._until_step_ends.close()
        if engine is not None:
            try:
                engine.finish(error)
            finally:
                engine.close()

    def _start(self, model: nn.Module) -> Engine:
        """At the first step, when the optimizer exists and any checkpoint has been loaded."""
        trainer, args = self._trainer, self._trainer.args
        self._finish(None)  # `auto_find_batch_size` starts over.
        runner = self._runner = _Runner(trainer, model)
        console = Console((ranks := ranks_of(runner)).rank == 0)
        name = time.strftime("%Y%m%d-%H%M%S")
        loggers = self._loggers(console, files.join(args.output_dir, f"runs/{name}")) if ranks.rank == 0 else []
        loop = Loop(
            runner.state,
            runner,
            ranks,
            console,
            Loggers(console, loggers, max(trainer.state.logging_steps, 1), partial(_settings, args)),
            position=lambda: self._at,
            step_number=lambda: self._at.global_step,
            log_dir=lambda fit_id: files.join(args.output_dir, f"{_OWN_FOLDER}/{name}-{fit_id[:6]}"),
            checkpoints=_TrainerCheckpoints(trainer, model, console, self._config.folder),
            accumulation=lambda: max(engine.step.batches, 1),
            words=_WORDS,
        )
        policy = self._policy_type(self._config, self._run)
        engine = self._engine = Engine(loop, self._history, policy, self._notify)
        engine.errors.can_run_again, self._state = False, trainer.state
        return engine

    def _notify(self, incident: Incident) -> None:
        for callback in self._trainer.callback_handler.callbacks:
            if incident.action == "rollback" and is_a(callback, "EarlyStoppingCallback"):
                callback.early_stopping_patience_counter = 0
        self.on_incident(self._trainer, incident)

    def _loggers(self, console: Console, folder: str) -> list[Logger]:
        """Those of `report_to`. The tab shares TensorBoard's writer, since of two in one folder only one shows live."""
        trainer, writer, loggers = self._trainer, None, list[Logger]()

        def log(callback: Any, values: dict[str, float], step: int) -> None:
            callback.on_log(trainer.args, trainer.state, trainer.control, logs=values, model=trainer.model)

        for callback in trainer.callback_handler.callbacks:
            if is_a(callback, "TensorBoardCallback"):
                writer = callback.tb_writer
            elif any(".integrations" in base.__module__ for base in type(callback).__mro__):
                loggers.append(Logger(type(callback).__name__, partial(log, callback)))
        return loggers + list(open_board(self._resources, folder, console, writer))

    def _track(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        self._loader = original(*args, **kwargs)
        return self._begin_pass(self._loader)

    def _begin_pass(self, loader: Any) -> Any:
        self._tracked = self._tracker.begin_pass(loader, ahead=self._trainer.args.gradient_accumulation_steps)
        return loader

    # One step

    def _training_step(self, original: Wrapper, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        trainer, engine, last = self._trainer, self._engine, self._at
        is_new, state = engine is None or self._state is not trainer.state, trainer.state
        if engine is not None and not is_new and engine.step.in_batch:
            engine.end_batch()
        per_step, epoch = trainer.args.gradient_accumulation_steps, math.floor(state.epoch or 0)
        total = state.global_step * per_step if is_new else last.total_batch_idx + 1
        in_epoch = round(((state.epoch or 0) - epoch) * state.global_step / (state.epoch or 1)) * per_step
        batch_idx = in_epoch if is_new or state.global_step != last.global_step else last.batch_idx + 1
        self._at = Position(total, batch_idx, epoch, state.global_step)
        engine = self._start(model) if engine is None or is_new else engine
        engine.begin_batch()
        drawn = self._tracked and self._tracked.claim_oldest()
        self._source = Source([drawn[1]], None, given=[drawn[0]]) if drawn else None
        loss: Tensor = original(model, *args, **kwargs)
        engine.before_backward(loss)
        if trainer.accelerator.sync_gradients:
            self._judge(engine)
        return loss

    def _compute_loss(self, original: Wrapper, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        engine = self._engine
        if engine is None or not engine.step.in_batch or is_replaying():
            return original(model, inputs, *args, **kwargs)
        self._runner.note_autocast()
        again = partial(self._runner.compute_loss, partial(original, model), args, kwargs)
        engine.record((inputs, again), self._source)
        return engine.errors.run(lambda: original(model, inputs, *args, **kwargs))

    def _judge(self, engine: Engine) -> None:
        """The Trainer clips and updates after this. For a step that is skipped, both do nothing."""
        trainer, (optimizer,) = self._trainer, engine.loop.state.optimizers
        clipping = Clipping(nothing, max_norm) if (max_norm := trainer.args.max_grad_norm or 0) > 0 else None
        engine.after_backward()
        engine.updates.run(optimizer, lambda closure: engine.updates.judge(optimizer, clipping))
        if engine.step.plan.skip:
            patch(self._until_step_ends, trainer.accelerator, nothing, "clip_grad_norm_")
            patch(self._until_step_ends, trainer.optimizer, nothing, "step")

    def _after_step(self, original: Wrapper, *args: Any, **kwargs: Any) -> Any:
        """It also follows each epoch, and then evaluates and saves if that is due."""
        engine, control = self._engine, self._trainer.control
        self._until_step_ends.close()
        if engine is not None:
            if engine.step.in_batch:
                engine.end_batch()
                engine.updates.release_schedulers()
            else:
                self._begin_pass(self._loader)
            if control.should_save or control.should_evaluate or control.should_training_stop:
                engine.check(at_end=control.should_training_stop)
        return original(*args, **kwargs)

    # Checkpoints

    def _save_state(self, original: Wrapper, folder: str) -> None:
        original(folder)
        if self._engine is not None and self._trainer.args.should_save:
            with self._engine.loop.console.attempt(f"write to {folder}"):
                files.write(files.join(folder, _STATE_FILE), json.dumps(self.state_dict()))

    def _load_state(self, original: Wrapper, folder: str | None) -> None:
        original(folder)
        if folder is not None and files.exists(path := files.join(os.fspath(folder), _STATE_FILE)):
            with Console(speaks=True).attempt(f"read {path}", "The guard's counts start anew."):
                self._load(json.loads(files.read(path, _MAX_STATE_BYTES)))


def _settings(args: Any) -> dict[str, Any]:
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm", "weight_decay", "seed")
    return {name: getattr(args, name) for name in (*names, "warmup_steps", "fp16", "bf16")}


class _GatheredMetrics(LoggedValues):
    def __init__(self, trainer: Any) -> None:
        gathered = getattr(trainer, _METRICS, None)
        self._lists: dict[str, Any] = gathered.get("train", {}) if isinstance(gathered, dict) else {}

    def capture(self) -> None:
        self._lengths = {name: len(values) for name, values in self._lists.items()}

    def restore(self, only_nonfinite: bool = False) -> None:
        for name, values in list(self._lists.items()):
            del values[self._lengths.get(name, 0) :]
            if not values:  # Its mean would raise.
                del self._lists[name]


class _Runner(FunctionRunner):
    def __init__(self, trainer: Any, model: nn.Module) -> None:
        super().__init__(model, scaler=trainer.accelerator.scaler)
        self._trainer = trainer
        self.state.optimizers = [internals.plain_optimizer(trainer.optimizer)]
        self.state.schedulers, self.state.logged = [trainer.lr_scheduler], _GatheredMetrics(trainer)

    def detach(self, stack: ExitStack, position: Position) -> None:
        """A subclass's `compute_loss` may gather metrics on the Trainer."""
        super().detach(stack, position)
        stack.callback(ModuleContents(nn.Module(), [self._trainer]).restore)

    def compute_loss(self, original: Wrapper, args: Any, kwargs: dict[str, Any], inputs: Any) -> Any:
        """As a mean over the micro-batch, which is how the engine compares it with a step's."""
        trainer, items = self._trainer, kwargs.get("num_items_in_batch")
        if items is not None and not items and "labels" in inputs:  # An experiment may have put other samples in.
            kwargs = kwargs | {"num_items_in_batch": int(inputs["labels"].ne(-100).sum()) or items}
        is_divided = trainer.compute_loss_func is not None or (trainer.model_accepts_loss_kwargs and items is not None)
        loss = original(inputs, *args, **kwargs).mean()
        return loss * trainer.args.gradient_accumulation_steps if is_divided else loss


class _TrainerCheckpoints(Checkpoints):
    """A halt writes one of the Trainer's own. The best snapshot of a run that looks lost is saved as a model."""

    how_to_resume = "trainer.train(resume_from_checkpoint={path!r})"

    def __init__(self, trainer: Any, model: nn.Module, console: Console, own: str | None) -> None:
        self._trainer, self._model, self._console = trainer, model, console
        saves = trainer.args.save_strategy != "no"
        self.folder = own or (files.join(trainer.args.output_dir, _OWN_FOLDER) if saves else None)

    def write(self, name: str, as_last: bool = False) -> str | None:
        trainer = self._trainer
        if self.folder is not None:
            with self._console.attempt(f"save {name}"):
                if as_last:
                    getattr(trainer, _SAVE)(self._model, None)
                    return files.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
                trainer.save_model(path := files.join(self.folder, name), _internal_call=True)
                return path
        return None
