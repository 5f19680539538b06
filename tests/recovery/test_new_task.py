"""A loss that rises by orders of magnitude for a good reason is no damage, and bad data after it costs no progress."""

import math

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_nanguard import NanGuardCallback
from tests.helpers import (
    BAD_ROW,
    History,
    Model,
    Sabotage,
    adam,
    assert_identical,
    at_batch,
    fit,
    guarded,
    halted,
    held_out_loss,
    make_batches,
    without,
)

pytestmark = pytest.mark.filterwarnings("ignore:NanGuard. the loss climbed")

CHANGE = 60
RISES = {"sudden": lambda since: 100, "gradual": lambda since: min(1.1**since, 100)}


def two_tasks(count, faults=None, rise="sudden"):
    made = make_batches(count, faults)
    made[CHANGE:] = [(x, y * RISES[rise](since), gate) for since, (x, y, gate) in enumerate(made[CHANGE:])]
    return made


def learner():
    return Model(lambda weights: adam(weights, lr=0.05))


@pytest.mark.parametrize("rise", RISES)
@pytest.mark.parametrize(
    ("fault", "streak"),
    [
        ("forward", range(65, 80)),
        ("forward", range(150, 165)),
        ("input", range(150, 165)),
        ("backward", range(179, 180)),
    ],
    ids=["at once", "later", "in the input", "at the end"],
)
def test_bad_data_after_it_is_only_skipped(rise, fault, streak):
    made, model, plain = two_tasks(180, dict.fromkeys(streak, fault), rise), learner(), learner()
    guard = guarded(model, made, ModelCheckpoint(every_n_train_steps=11), guard={"snapshot_every_n_steps": 25})
    fit(plain, without(made, streak))
    assert guard.stats.rollbacks == 0
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("rise", RISES)
@pytest.mark.parametrize("value", [math.nan, 1e30])
def test_a_wreck_after_it_goes_back_only_a_little(rise, value):
    history, guard = History(), NanGuardCallback(snapshot_every_n_steps=10, patience=1)
    fit(learner(), two_tasks(190, rise=rise), guard, Sabotage([185], value), history)
    restored = history.states[187]["model"]
    assert any(
        torch.equal(state["model"]["net.0.weight"], restored["net.0.weight"]) for state in history.states[165:185]
    )
    assert guard.stats.rollbacks == 1


def test_damage_after_it_does_not_push_out_the_best_snapshot_since():
    made, model, plain = two_tasks(260), learner(), learner()
    guarded(model, made, Sabotage([185], 1e4), Sabotage([255]), guard={"snapshot_every_n_steps": 20})
    fit(plain, made[:150])
    assert sum(map(model.loss, made[-20:])) < sum(map(plain.loss, made[-20:]))


class Weighted(Model):
    def __init__(self):
        super().__init__(adam)
        self.register_buffer("factor", torch.tensor(1.0))

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == CHANGE:
            self.factor.fill_(1e4)

    def loss(self, batch):
        return self.factor * super().loss(batch)


def test_a_weight_of_the_loss_in_a_buffer_does_not_flatter_older_snapshots():
    made, model = make_batches(150, dict.fromkeys(range(120, 132), "forward")), Weighted()
    guard = guarded(model, made, Sabotage([145]), guard={"snapshot_every_n_steps": 20})
    assert [incident.action for incident in guard.incidents] == ["skip", "rollback"]
    assert model.factor == 1e4


def test_such_a_buffer_is_rolled_back_if_it_is_what_fails():
    wreck = at_batch(30, lambda trainer: model.factor.fill_(math.inf))
    guard = guarded(model := Weighted(), make_batches(45), wreck)
    assert (guard.stats.rollbacks, model.factor) == (1, 1)


@pytest.mark.parametrize("action", ["rollback", "halt", "warn"])
@pytest.mark.parametrize(("rise", "at"), [("sudden", 66), ("sudden", 99), ("gradual", 104), ("gradual", 130)])
@pytest.mark.parametrize(("fault", "op"), [("forward", "log"), ("backward", "sqrt")])
def test_a_fault_with_a_cause_of_its_own_is_not_called_a_divergence(action, rise, at, fault, op):
    cause = guarded(learner(), two_tasks(at + 1, {at: fault}, rise), guard={"action": action}).incidents[0].cause
    assert (cause.phase, cause.op, cause.rows) == (fault, op, (BAD_ROW,))


def test_a_gradual_rise_that_has_stopped_is_not_blamed_for_a_later_wreck():
    guard = guarded(learner(), two_tasks(200, rise="gradual"), Sabotage([195]))
    assert guard.incidents[0].cause.phase != "divergence"


@pytest.mark.parametrize("fault", ["input", "forward"])
def test_bad_data_during_the_rise_does_not_make_the_weights_count_as_wrecked(fault):
    made, plain = two_tasks(90, dict.fromkeys(range(68, 90), fault)), learner()
    error = halted(learner(), made, ModelCheckpoint(every_n_train_steps=10), guard={"action": "halt"})
    fit(plain, made[:68])
    assert error.incident.count == 10
    assert_identical(torch.load(error.checkpoint_path, weights_only=True)["state_dict"], plain.state_dict())


@pytest.mark.parametrize(
    "keywords", [{"action": "halt"}, {"fault_window": 20}, {"diagnose": False, "fault_window": 20}]
)
def test_a_halt_for_bad_data_keeps_what_was_learned(keywords):
    made, plain = two_tasks(160, dict.fromkeys(range(130, 160), "input")), learner()
    error = halted(learner(), made, guard=keywords)
    fit(plain, made[:130])
    assert_identical(torch.load(error.checkpoint_path, weights_only=True)["state_dict"], plain.state_dict())


def test_rollback_on_spike_lets_a_quick_learner_leave_the_first_task_behind():
    made, model = make_batches(200), Model()
    made[CHANGE:] = [(x, y + 100, gate) for x, y, gate in made[CHANGE:]]
    guard = guarded(model, made, guard={"rollback_on_spike": True, "max_rollbacks": 1})
    assert guard.stats.rollbacks == 1
    assert model.loss(made[-1]) < 10


@pytest.mark.parametrize("at", range(CHANGE, CHANGE + 8))
def test_rollback_on_spike_sees_a_wreck_just_after_the_change(at):
    made, model = make_batches(100), Model(adam)
    made[CHANGE:] = [(x, y + 10, gate) for x, y, gate in made[CHANGE:]]
    guarded(model, made, Sabotage([at], 1e6), guard={"rollback_on_spike": True})
    assert model.loss(made[-1]) < 1000


def test_rollback_on_spike_gives_way_to_it_and_spares_the_learning_rate():
    made, model, plain = two_tasks(200), Model(), Model()
    guard = NanGuardCallback(rollback_on_spike=True, snapshot_every_n_steps=10)
    trainer = fit(model, made, guard, gradient_clip_val=10)
    fit(plain, made[:170], gradient_clip_val=10)
    assert (guard.stats.rollbacks, trainer.callback_metrics["nanguard/min_lr_factor"]) == (3, 1)
    assert sum(map(model.loss, made[-20:])) < sum(map(plain.loss, made[-20:]))


@pytest.mark.parametrize("diagnose", [True, False])
@pytest.mark.parametrize("damaged", [7, 60])
def test_damage_that_lasts_is_not_taken_for_a_new_task(damaged, diagnose):
    model = Model(adam)
    start, wrecks = held_out_loss(model), [Sabotage([damaged], 1e3), Sabotage([159], 1e30)]
    guarded(model, make_batches(170), *wrecks, guard={"snapshot_every_n_steps": 10, "diagnose": diagnose})
    assert held_out_loss(model) <= start
