"""The callbacks beside each other, and where they cannot work."""

import subprocess
import sys

import pytest
from lightning.fabric import Fabric
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_nanguard import ActivationMonitor, GradientMonitor, KeepInFloat32, LossScaleMonitor, NanGuardCallback
from lightning_nanguard.runtime.patching import PATCHED, Patch
from tests.helpers import (
    ROOT,
    Model,
    Sabotage,
    amp,
    assert_identical,
    fit,
    make_batches,
    ours,
    sgd,
    training_state,
    without,
)


class Alerting(NanGuardCallback):
    heard = ()

    def on_incident(self, trainer, incident):
        self.heard += (incident.action,)


def test_two_guards_act_as_one(recwarn):
    made, first, second = make_batches(30, {2: "input"}), NanGuardCallback(), Alerting()
    assert_identical(
        training_state(fit(Model(), made, first, second)), training_state(fit(Model(), without(made, [2])))
    )
    assert (second.stats, second.heard) == (first.stats, ("skip",))
    assert not any("several guards" in text for text in ours(recwarn))


def test_a_second_guard_whose_keywords_differ_is_told_so():
    second = Alerting(action="halt", patience=1)
    with pytest.warns(UserWarning, match="the keywords of Alerting are ignored"):
        fit(Model(), make_batches(4, {2: "input"}), NanGuardCallback(), second)
    assert second.heard == ("skip",)


def test_two_guards_resume_as_one():
    saver = ModelCheckpoint()
    fit(Model(), make_batches(6), NanGuardCallback(), Alerting(), Sabotage([2]), saver)
    guards = Alerting(), NanGuardCallback()
    fit(Model(), make_batches(6), *guards, ckpt_path=saver.best_model_path, max_epochs=2)
    assert [(guard.stats.steps, guard.stats.rollbacks) for guard in guards] == [(12, 1)] * 2


def test_a_guard_that_the_module_brings_works_beside_the_trainers():
    class Bringing(Model):
        def configure_callbacks(self):
            return NanGuardCallback()

    trainer = fit(Bringing(), make_batches(4, {2: "input"}), Alerting())
    assert {callback.stats.skipped_steps for callback in trainer.callbacks} == {1}


@pytest.mark.parametrize("kinds", [(LossScaleMonitor, GradientMonitor), (GradientMonitor, NanGuardCallback, Alerting)])
def test_several_callbacks_leave_nothing_behind(kinds):
    def attributes(trainer):
        parts = trainer, trainer.strategy, trainer.precision_plugin, trainer.lightning_module
        return [set(vars(part)) for part in parts]

    made = make_batches(4, {3: "input"})
    watched = fit(Model(), made, *(kind() for kind in kinds), plugins=[amp()])
    assert attributes(watched) == attributes(fit(Model(), made, plugins=[amp()]))


def test_importing_leaves_lightnings_logger_alone():
    program = (
        "from lightning.pytorch.utilities.rank_zero import rank_zero_module as module; before = module.log;"
        "from lightning_nanguard import NanGuardCallback; assert module.log is before, module.log"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize("kind", [NanGuardCallback, GradientMonitor, ActivationMonitor, KeepInFloat32])
def test_under_fabric_each_says_that_it_does_nothing(kind):
    model, callback = Model().net, kind(modules=["0"]) if kind is KeepInFloat32 else kind()
    with pytest.warns(UserWarning, match=f"{kind.__name__} does not support Lightning Fabric"):
        Fabric(accelerator="cpu", callbacks=[callback]).setup(model, sgd(model.parameters()))


def test_under_xla_it_says_that_it_does_nothing():
    class XLAAccelerator(CPUAccelerator):
        """The real one needs torch_xla."""

    guard = NanGuardCallback()
    with pytest.warns(UserWarning, match="does not support XLA"):
        trainer = fit(Model(), make_batches(3), guard, accelerator=XLAAccelerator())
    assert (trainer.global_step, guard.stats.steps) == (3, 0)


@pytest.mark.parametrize("kind", [GradientMonitor, LossScaleMonitor])
def test_a_monitor_patches_nothing(kind, monkeypatch):
    monkeypatch.delattr(Patch, "__init__")
    fit(Model(), make_batches(3, {1: "input"}), monitor := kind())
    assert monitor.state_dict()["faults"] == 2


def test_each_listed_patch_is_one_that_the_package_makes():
    sources = "".join(path.read_text() for path in (ROOT / "lightning_nanguard").rglob("*.py"))
    assert [name for names in PATCHED.values() for name in names.split() if f'"{name}"' not in sources] == []
