"""`NANGUARD`, through the entry points of the installed package."""

import os
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import pytorch_lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import (
    ROOT,
    Model,
    assert_identical,
    fit,
    loader,
    make_batches,
    make_trainer,
    ours,
    training_state,
    without,
)

FAULTS = {2: "input"}


class OwnGuard(NanGuardCallback):
    pass


def guards(trainer):
    return [callback for callback in trainer.callbacks if isinstance(callback, NanGuardCallback)]


@pytest.fixture(autouse=True)
def _on(monkeypatch):
    monkeypatch.setenv("NANGUARD", "1")


@pytest.mark.parametrize("value", ["1", "True", " yes\r", '"1"'])
def test_it_guards_a_script_that_has_no_guard(value, monkeypatch):
    monkeypatch.setenv("NANGUARD", value)
    trainer = fit(Model(), made := make_batches(5, FAULTS))
    assert [guard.stats.faults for guard in guards(trainer)] == [1]
    monkeypatch.delenv("NANGUARD")
    assert_identical(training_state(trainer), training_state(fit(Model(), without(made, FAULTS))))


def test_it_serves_the_other_namespace():
    class Legacy(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.gate = Model().children()

        loss, training_step = Model.loss, Model.training_step

        def configure_optimizers(self):
            return Model().make_optimizer(self.parameters())

    trainer = fit(Legacy(), make_batches(5, FAULTS), namespace=pytorch_lightning)
    assert [guard.stats.skipped_steps for guard in guards(trainer)] == [1]


@pytest.mark.parametrize("value", ["", "0", "false", "OFF"])
def test_it_can_be_off(value, monkeypatch):
    monkeypatch.setenv("NANGUARD", value)
    assert not fit(Model(), make_batches(1)).callbacks


def test_unset_it_imports_nothing_else():
    program = (
        "import sys, importlib.metadata as m; (entry,) = m.entry_points(group='lightning.pytorch.callbacks_factory',"
        " name='nanguard'); before = set(sys.modules); print(entry.load()(), *sorted(set(sys.modules) - before))"
    )
    environment = {name: value for name, value in os.environ.items() if name != "NANGUARD"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == ["[]", "lightning_nanguard", "lightning_nanguard.entry_point"]


def test_it_can_name_a_configuration_file(monkeypatch):
    monkeypatch.setenv("NANGUARD", str(ROOT / "configs/strict.yaml"))
    with pytest.raises(TrainingHaltedError):
        fit(Model(), make_batches(5, FAULTS))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("ture", "should be 1, 0, scan or the path .* got 'ture'"),
        (".", "got '.'"),
        ("typo.yaml", "did you mean `patience`"),
    ],
)
def test_a_bad_value_is_refused_when_the_trainer_is_made(value, message, monkeypatch):
    Path("typo.yaml").write_text("pateince: 3")
    monkeypatch.setenv("NANGUARD", value)
    with pytest.raises(ValueError, match=f"^NANGUARD.*{message}"):
        make_trainer()


@pytest.mark.parametrize("kind", [NanGuardCallback, OwnGuard])
@pytest.mark.parametrize("from_module", [False, True])
def test_a_scripts_own_guard_wins(kind, from_module, monkeypatch, recwarn):
    monkeypatch.setenv("NANGUARD", str(ROOT / "configs/strict.yaml"))
    own, model = kind(), Model()
    model.configure_callbacks = lambda: [own] if from_module else []
    trainer = fit(model, make_batches(5, FAULTS), *([] if from_module else [own]))
    assert trainer.callbacks == [own]
    assert (own.stats.steps, own.stats.faults) == (5, 1)
    assert not any("several guards" in text for text in ours(recwarn))


@pytest.mark.parametrize(("first", "second"), [(0, 0), (1, 0), (0, 1)])
def test_a_resume_keeps_the_totals_whoever_adds_the_guard(first, second, recwarn):
    saver, made = ModelCheckpoint("saved"), make_batches(5, FAULTS)
    fit(Model(), made, saver, *[NanGuardCallback()] * first)
    callbacks = [ModelCheckpoint("saved"), *[NanGuardCallback()] * second]
    trainer = fit(Model(), made, *callbacks, ckpt_path=saver.best_model_path, max_epochs=2)
    assert [(guard.stats.steps, guard.stats.faults) for guard in guards(trainer)] == [(10, 2)]
    assert trainer.callbacks[-1] is callbacks[0]
    assert not any("Please add the following callbacks" in str(warning.message) for warning in recwarn)


def test_trainers_may_share_a_list_of_callbacks_and_fit_twice():
    shared = [pl.Callback()]  # Lightning appends to it.
    for _ in range(2):
        trainer = pl.Trainer(callbacks=shared, max_epochs=1, barebones=True, accelerator="cpu")
        for epochs in (1, 2):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(Model(), loader(make_batches(5, FAULTS)))
            assert [guard.stats.faults for guard in guards(trainer)] == [epochs]


def test_it_warns_and_stands_aside_under_deepspeed():
    class DeepSpeedStrategy(SingleDeviceStrategy):
        """The guard knows it by its name."""

    with pytest.warns(UserWarning, match="NANGUARD is set, but this run is not guarded: DeepSpeed"):
        trainer = fit(Model(), make_batches(3), strategy=DeepSpeedStrategy())
    assert (trainer.global_step, trainer.callbacks) == (3, [])
