"""Rolling back, halting, and what may reach a checkpoint."""

import math
import pickle
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.nn.utils import prune
from torch.optim import lr_scheduler

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import (
    PRECISIONS,
    History,
    Model,
    Sabotage,
    adam,
    amp,
    assert_identical,
    at_batch,
    decaying,
    fit,
    guarded,
    halted,
    is_finite,
    loader,
    make_batches,
    one_line,
    ours,
    sgd,
    training_state,
)

QUICK = {"patience": 3, "snapshot_every_n_steps": 5}
SNAPSHOT_GB = (49 * 4) * 2 / 1e9  # `Model`'s 49 weights, and as many of SGD's momentum.


def checkpoints():
    return {path.name: torch.load(path, weights_only=True) for path in Path().rglob("*.ckpt")}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_rollback_restores_the_best_snapshot_and_time_goes_on(precision):
    history, guard = History(), NanGuardCallback(**QUICK)
    model = Model(adam, decaying, batch_norm=True)
    plugins = {"plugins": [amp(4.0, growth_interval=7)]} if precision == "16-mixed" else {"precision": precision}
    trainer = fit(model, make_batches(25), guard, Sabotage([17]), history, **plugins)

    restored, snapshot, before = history.states[19], history.states[15], history.states[18]
    assert_identical(restored["model"], snapshot["model"])
    assert_identical(restored["optimizers"][0]["state"], snapshot["optimizers"][0]["state"])
    assert restored["scaler"] == snapshot["scaler"]
    assert restored["optimizers"][0]["param_groups"] == before["optimizers"][0]["param_groups"]
    assert (trainer.global_step, guard.stats.rollbacks, guard.incidents[0].action) == (25, 1, "rollback")


def test_finite_broken_weights_roll_back_after_patience_and_the_report_says_why():
    guard = guarded(Model(), make_batches(25), Sabotage([12], 1e30), guard=QUICK)
    skips, incident = guard.incidents
    assert (guard.stats.faults, guard.stats.rollbacks, skips.count, incident.action) == (3, 1, 2, "rollback")
    assert str(incident).startswith("NanGuard: the run diverged")


def test_damage_that_shows_in_few_rows_is_not_blamed_on_their_data():
    class Counts(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch, batch_idx):
            return (batch * self.weight).exp().mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.weight.data *= 1000 if batch_idx == 12 else 1

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    batches = [torch.tensor([1.0, *[-1.0] * 7]).roll(shift) for shift in range(25)]
    _, incident = guarded(Counts(), batches, guard=QUICK).incidents
    assert (incident.action, incident.cause.phase, incident.samples) == ("rollback", "divergence", ())
    saved = Path(incident.path, "report.md").read_text()
    assert "Look at the data" not in saved


@pytest.mark.parametrize("diagnose", [True, False])
def test_a_halt_after_the_last_rollback_keeps_the_best_snapshot(diagnose):
    model, history = Model(), History()
    keywords = {"snapshot_every_n_steps": 15, "diagnose": diagnose, "dirpath": "out"}
    error = halted(model, make_batches(50), Sabotage([38, 40, 42, 44]), history, guard=keywords)
    assert "has used up `max_rollbacks=3`" in one_line(error)
    assert_identical(model.state_dict(), history.states[30]["model"])
    assert_identical(torch.load(error.checkpoint_path, weights_only=True)["state_dict"], model.state_dict())


@pytest.mark.parametrize(("steps", "faults"), [(20, 20), (99, 51)])
def test_a_fit_in_which_no_step_is_applied_halts_and_saves_nothing(steps, faults):
    error = halted(Model(), make_batches(steps, dict.fromkeys(range(steps), "forward")), guard={"dirpath": "out"})
    assert (error.incident.count, error.incident.cause.op, error.checkpoint_path) == (faults, "log", None)


def test_without_a_replay_the_scale_sinks_to_its_minimum():
    history, made = History(), make_batches(60, dict.fromkeys(range(3, 60), "backward"))
    keywords = {"action": "halt", "patience": 2, "min_loss_scale": 0.4, "diagnose": False}
    halted(Model(), made, history, guard=keywords, plugins=[amp(4.0)])
    assert [state["scaler"]["scale"] for state in history.states[3:]] == pytest.approx([4, 2, 1, 0.5, 0.4, 0.4])


SCHEDULERS = {
    "none": None,
    "recursive": decaying,
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=40),
}


class Rates(pl.Callback):
    """The share of its own learning rate, which a checkpoint would hold, that each step gets."""

    def __init__(self):
        self.factors = {}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        rate, own = optimizer.param_groups[0]["lr"], optimizer.state_dict()["param_groups"][0]["lr"]
        self.factors[trainer.global_step] = rate / own


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_the_cut_holds_under_any_scheduler_and_is_lifted(scheduler):
    rates, made = Rates(), make_batches(30)
    guard = NanGuardCallback(rollback_reset_steps=8, rollback_lr_factor=0.5)
    trainer = fit(Model(scheduler=SCHEDULERS[scheduler]), made, guard, Sabotage([2, 5, 8]), rates)
    assert list(rates.factors.values()) == pytest.approx([1] * 7 + [0.5] * 3 + [0.25] * 8 + [0.5] * 8 + [1] * 4)
    plain = fit(Model(scheduler=SCHEDULERS[scheduler]), made[:27])
    assert trainer.optimizers[0].param_groups[0]["lr"] == plain.optimizers[0].param_groups[0]["lr"]


def test_the_guards_state_survives_a_resume():
    made = make_batches(10, {1: "forward"})
    first = NanGuardCallback()
    fit(Model(), made, first, Sabotage([3, 6])).save_checkpoint("saved.ckpt")
    assert "NanGuardCallback" in checkpoints()["saved.ckpt"]["callbacks"]

    rates, second = Rates(), NanGuardCallback(patience=4)
    fit(Model(), made, second, rates, ckpt_path="saved.ckpt", max_epochs=2)
    assert list(rates.factors.values()) == pytest.approx([0.1] * 10)
    assert (second.stats.steps, second.stats.faults, second.stats.rollbacks) == (20, 4, 2)
    assert [incident.cause for incident in second.incidents] == [incident.cause for incident in first.incidents]
    assert second.incidents[0].count == 2


def test_state_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match="format version 99"):
        NanGuardCallback().load_state_dict(NanGuardCallback().state_dict() | {"version": 99})


def test_corrupt_data_is_skipped_past_patience_and_halts_at_the_rate():
    guard = guarded(Model(), make_batches(60, dict.fromkeys(range(10, 50), "input")))
    assert (guard.stats.faults, guard.stats.rollbacks) == (40, 0)

    model, made = Model(), make_batches(90, dict.fromkeys(range(10, 90), "input"))
    error = halted(model, made)
    assert error.incident.count == 51
    assert_identical(model.state_dict(), training_state(fit(Model(), made[:10]))["model"])


def test_a_mask_that_every_batch_holds_does_not_rule_out_a_rollback():
    class Masked(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch[:3])

    made = [(*batch, torch.tensor([0, -math.inf])) for batch in make_batches(20)]
    assert guarded(Masked(), made, Sabotage([7], 1e30), guard=QUICK).stats.rollbacks == 1


def test_a_resumed_run_skips_a_streak_that_it_begins_with(tmp_path):
    made, model, plain = make_batches(30, dict.fromkeys(range(15), "forward")), Model(), Model()
    fit(Model(), made[15:], NanGuardCallback()).save_checkpoint(tmp_path / "last.ckpt")
    guarded(model, made, ckpt_path=tmp_path / "last.ckpt", max_epochs=2)
    fit(plain, made[15:], max_epochs=2)
    assert_identical(model.state_dict(), plain.state_dict())


def test_the_halt_checkpoint_resumes():
    model, made = Model(adam, decaying), make_batches(20, dict.fromkeys(range(5, 8), "forward"))
    error = halted(model, made, guard={"action": "halt", "patience": 3, "dirpath": "out"}, min_steps=15)
    assert repr(error.checkpoint_path) in str(error)
    assert str(error.incident) in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    assert_identical(torch.load(error.checkpoint_path, weights_only=True)["state_dict"], model.state_dict())

    guard = NanGuardCallback(action="halt", patience=3)
    trainer = fit(Model(adam, decaying), make_batches(20), guard, ckpt_path=error.checkpoint_path)
    assert trainer.global_step == 20
    assert (guard.stats.faults, guard.incidents[-1].action) == (3, "halt")


@pytest.mark.parametrize("poisoned", ["net.0.weight", "net.1.running_var"])
def test_a_start_that_is_not_finite_halts_at_once(poisoned):
    model = Model(batch_norm=True)
    model.state_dict()[poisoned][0] = math.nan
    error = halted(model, make_batches(5), ModelCheckpoint(save_last=True))
    assert (error.checkpoint_path, error.incident.cause.phase, model.global_step) == (None, "state", 0)
    assert not checkpoints()


SAVERS = [{}, {"save_weights_only": True}, {"save_on_exception": True}]


@pytest.mark.parametrize("action", ["rollback", "halt"])
@pytest.mark.parametrize("options", SAVERS, ids=str)
def test_ruined_weights_are_never_written(action, options):
    if "save_on_exception" in options and not hasattr(ModelCheckpoint(), "save_on_exception"):
        pytest.skip("this Lightning has no save_on_exception")
    saver, seen = ModelCheckpoint(every_n_train_steps=1, save_last=True, **options), []
    look = LambdaCallback(on_train_batch_start=lambda *args: seen.extend(checkpoints().values()))
    guard = NanGuardCallback(action=action)
    if action == "rollback":
        fit(Model(), make_batches(8), guard, Sabotage([4]), look, saver)
        assert guard.stats.rollbacks == 1
    else:
        with pytest.raises(TrainingHaltedError) as raised:
            fit(Model(), make_batches(8), guard, Sabotage([4]), look, saver)
        if "save_weights_only" in options:  # Such a file cannot be resumed from.
            assert raised.value.checkpoint_path is None
        else:
            assert checkpoints()[Path(raised.value.checkpoint_path).name]["global_step"] == 4
    assert Path(saver.best_model_path).exists()
    for checkpoint in (*seen, *checkpoints().values()):
        assert is_finite([checkpoint["state_dict"], checkpoint.get("optimizer_states")])


def test_a_foreign_exception_does_not_write_ruined_weights():
    class SaveOnCrash(pl.Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.global_step == 3:
                raise KeyError

        def on_exception(self, trainer, *args):
            trainer.save_checkpoint("crash.ckpt")

    with pytest.raises(KeyError), pytest.warns(UserWarning, match="did not write crash.ckpt"):
        fit(Model(), make_batches(5), NanGuardCallback(), Sabotage([2]), SaveOnCrash())
    assert not checkpoints()


def test_ruined_optimizer_state_is_found_although_every_step_looks_healthy():
    def spoil(trainer, *args):
        if trainer.global_step == 3:
            next(iter(trainer.optimizers[0].state.values()))["exp_avg_sq"].fill_(math.inf)

    guard = NanGuardCallback()
    trainer = fit(Model(adam), make_batches(8), LambdaCallback(on_train_batch_end=spoil), guard)
    assert (guard.stats.faults, guard.stats.rollbacks, guard.incidents[0].cause.phase) == (0, 1, "optimizer")
    assert is_finite(training_state(trainer))


@pytest.mark.parametrize(
    ("name", "value", "actions"),
    [("running_var", math.inf, ["rollback"]), ("best", math.inf, []), ("best", math.nan, ["warn"])],
)
def test_a_buffer_that_turns_nonfinite_between_steps(name, value, actions):
    def spoil(trainer, module):
        (module.net[1].running_var if name == "running_var" else module.best).fill_(value)

    model = Model(batch_norm=True)
    model.register_buffer("best", torch.zeros(()))
    guard = guarded(model, make_batches(3), LambdaCallback(on_train_epoch_end=spoil))
    assert [incident.action for incident in guard.incidents] == actions
    assert not model.best.isnan()


@pytest.mark.parametrize("hook", ["on_validation_epoch_end", "on_train_epoch_end"])
@pytest.mark.parametrize("start", [0, math.nan], ids=["a score", "a placeholder"])
def test_a_score_that_turns_nan_in_a_buffer_costs_no_progress(hook, start):
    class Scores(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("iou", torch.full((2,), float(start)))

        def training_step(self, batch, batch_idx):
            self.iou.nan_to_num_() if math.isnan(start) else None
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            pass

        def val_dataloader(self):
            return loader(make_batches(1))

    setattr(Scores, hook, lambda self: setattr(self, "iou", torch.tensor([0.5, math.nan])))
    model, plain, options = Scores(), Scores(), {"max_epochs": 3, "val_check_interval": 4}
    guard = guarded(model, make_batches(12), guard=QUICK, **options)
    fit(plain, make_batches(12), **options)
    assert_identical(model.net.state_dict(), plain.net.state_dict())
    assert (len(guard.incidents), model.iou.isnan().any()) == ((0, True) if math.isnan(start) else (1, False))


def test_a_rollback_to_before_the_optimizer_was_replaced():
    swap = at_batch(11, lambda trainer: setattr(trainer, "optimizers", [sgd(model.parameters())]), "on_train_batch_end")
    model = Model(adam)
    guard = guarded(model, make_batches(12), swap, Sabotage([14]), max_epochs=2)
    assert guard.stats.rollbacks == 1
    assert is_finite(model.state_dict())


def test_a_rollback_to_before_a_weight_was_pruned():
    model = Model()
    cut = at_batch(5, lambda trainer: prune.l1_unstructured(model.net[0], "weight", 0.3))
    spoil = at_batch(9, lambda trainer: model.net[0].weight_orig.data.fill_(math.nan))
    assert guarded(model, make_batches(15), cut, spoil).stats.rollbacks == 1
    assert is_finite(model.state_dict())


def test_validation_never_sees_ruined_weights():
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

        def val_dataloader(self):
            return loader(make_batches(2))

    trainer = fit(Validating(), make_batches(6), NanGuardCallback(), Sabotage([5]))
    assert trainer.callback_metrics["val_loss"].isfinite()


@pytest.mark.parametrize("fits", [0.1, 0.75])  # The second holds the weights alone, until the optimizer has state.
@pytest.mark.unguarded
def test_where_no_snapshot_fits_it_warns_once_and_halts(fits, recwarn):
    error = halted(
        Model(), make_batches(30), Sabotage([17], 1e30), guard=QUICK | {"max_snapshot_gb": fits * SNAPSHOT_GB}
    )
    assert sum("no snapshot fits" in text for text in ours(recwarn)) == 1
    assert error.checkpoint_path is None
    assert "weights are of no use" in " ".join(str(error).split())
