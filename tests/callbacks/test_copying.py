"""Whoever copies or pickles the Trainer, the module or a callback, at whatever moment, the run goes on as it was."""

import copy
import io
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_nanguard import ActivationMonitor, GradientMonitor, KeepInFloat32, LossScaleMonitor, NanGuardCallback
from tests.helpers import (
    Manual,
    Model,
    Sabotage,
    adam,
    assert_identical,
    at_batch,
    decaying,
    fit,
    make_batches,
    make_trainer,
    training_state,
)

HOOKS = [
    "on_train_start",
    "on_train_batch_start",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_train_end",
]
PARTS = {
    "module": lambda trainer: trainer.lightning_module,
    "callbacks": lambda trainer: trainer.callbacks,
    "optimizers": lambda trainer: [trainer.optimizers, trainer.lr_scheduler_configs],
    "trainer": lambda trainer: trainer,
}
FAULTS = {1: "forward"}


def through_pickle(value):
    return pickle.loads(pickle.dumps(value))


class Copier(pl.Callback):
    """Copies a part of the run in each of `HOOKS`, and notes where that fails."""

    def __init__(self, part, duplicate):
        self.part, self.duplicate, self.failures = part, duplicate, set()

    def copy(self, hook, trainer):
        try:
            self.duplicate(PARTS[self.part](trainer))
        except Exception:
            self.failures.add(hook)


for name in HOOKS:
    setattr(Copier, name, lambda self, trainer, *args, hook=name: self.copy(hook, trainer))


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize(
    ("part", "duplicate"), [*((part, copy.deepcopy) for part in PARTS), ("trainer", through_pickle)]
)
def test_copies_in_every_hook_of_healthy_skipped_and_rolled_back_steps(kind, part, duplicate):
    def run(*callbacks):
        return training_state(fit(kind(optimizer=adam, scheduler=decaying), make_batches(4, FAULTS), *callbacks))

    plain, copier, guard = Copier(part, duplicate), Copier(part, duplicate), NanGuardCallback()
    run(plain)
    assert_identical(run(guard, Sabotage([2]), copier), run(NanGuardCallback(), Sabotage([2])))
    assert copier.failures == plain.failures
    assert "on_train_batch_end" not in copier.failures
    assert (guard.stats.faults, guard.stats.rollbacks) == (2, 1)


class KeepsACopy(Model):
    """As a module does that keeps its best weights, or a target network."""

    def training_step(self, batch, batch_idx):
        self.pickles.append(pickle.dumps(copy.deepcopy(self.net)))
        return self.loss(batch)

    def on_train_batch_end(self, *args):
        self.pickles.append(pickle.dumps(self))


@pytest.mark.parametrize("make_callback", [NanGuardCallback, lambda: KeepInFloat32(modules=["net.0"])])
def test_a_module_pickled_in_mid_run_opens_without_this_package(make_callback):
    KeepsACopy.pickles = pickles = []
    fit(KeepsACopy(), make_batches(3, FAULTS), make_callback())
    assert len(pickles) >= 6
    assert not any(b"lightning_nanguard" in data for data in pickles)


def test_a_copy_made_while_the_layers_are_sampled_gathers_nothing():
    twins = []
    keep = at_batch(0, lambda trainer: twins.append(copy.deepcopy(trainer.lightning_module.net)), "on_after_backward")
    fit(Model(), make_batches(2), ActivationMonitor(), keep)
    assert not twins[0](torch.ones(6, 4))._backward_hooks  # noqa: SLF001


def test_a_trainer_copied_on_a_skipped_step_trains_on_its_own():
    twins = []

    class Forking(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 2 and not twins:
                twins.append(copy.deepcopy(trainer))

    guard = NanGuardCallback()
    trainer = fit(Model(), make_batches(4, FAULTS), guard, Forking())
    state, (twin,) = training_state(trainer), twins
    twin.fit_loop.max_epochs = 2
    twin.fit(twin.lightning_module, DataLoader(make_batches(4, {3: "input"}), batch_size=None))
    assert twin.callbacks[0].incidents[-1].cause.phase == "input"
    assert_identical(training_state(trainer), state)
    assert (guard.stats.steps, guard.stats.faults) == (4, 1)


@pytest.mark.parametrize("kind", [NanGuardCallback, GradientMonitor, LossScaleMonitor])
def test_a_pickled_callback_needs_no_class_but_its_own(kind):
    callback, file = kind(), io.BytesIO()
    fit(Model(), make_batches(4, FAULTS), callback)
    torch.save(callback, file)
    file.seek(0)
    with torch.serialization.safe_globals([kind]):
        assert torch.load(file, weights_only=True).state_dict() == callback.state_dict()


def test_a_pickled_guard_keeps_its_keywords_totals_and_incidents():
    guard = NanGuardCallback(dirpath=Path("elsewhere"))
    fit(Model(), make_batches(4, FAULTS), guard)
    twin = through_pickle(guard)
    assert (twin.stats, twin.state_dict()) == (guard.stats, guard.state_dict())
    assert [each.cause for each in twin.incidents] == [each.cause for each in guard.incidents]
    fit(Model(), make_batches(3, {2: "input"}), twin)
    assert Path(twin.incidents[0].path).parent.name == "elsewhere"
    assert guard.stats.steps == 4


class KeepsItsCallbacks(Model):
    def __init__(self, callbacks):
        super().__init__()
        self.save_hyperparameters(logger=False)


def test_a_guard_among_the_hyperparameters_is_saved_and_loaded():
    model, saver = KeepsItsCallbacks([NanGuardCallback()]), ModelCheckpoint(every_n_train_steps=1)
    fit(model, make_batches(4, FAULTS), *model.hparams.callbacks, saver)
    with torch.serialization.safe_globals([NanGuardCallback]):
        loaded = KeepsItsCallbacks.load_from_checkpoint(saver.best_model_path)
    assert loaded.hparams.callbacks[0].stats.faults == 1


class Spawning(pl.LightningDataModule):
    def collate(self, batch):
        return batch

    def train_dataloader(self):
        options = {"collate_fn": self.collate, "num_workers": 1, "multiprocessing_context": "spawn"}
        late = self.trainer.current_epoch == 1  # By then the guard is attached, and has just skipped a step.
        return DataLoader(make_batches(2, FAULTS), batch_size=None, **options if late else {})


def test_spawned_workers_pickle_the_trainer():
    guard = NanGuardCallback()
    make_trainer(guard, max_epochs=2, reload_dataloaders_every_n_epochs=1).fit(Model(), datamodule=Spawning())
    assert (guard.stats.steps, guard.stats.faults) == (4, 2)


def test_a_pickled_activation_monitor_needs_no_class_but_its_own():
    fit(Model(), make_batches(1), monitor := ActivationMonitor())
    torch.save(monitor, "monitor.pt")
    with torch.serialization.safe_globals([ActivationMonitor]):
        assert torch.load("monitor.pt", weights_only=True).table() == monitor.table()
