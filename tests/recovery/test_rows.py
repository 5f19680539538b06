"""One real run for each row of the two tables, against the same run without the guard where there is one."""

import copy
import math
import queue
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from lightning_nanguard import NanGuardCallback, TrainingHaltedError, is_replaying
from tests.helpers import (
    History,
    Manual,
    Model,
    Sabotage,
    adam,
    amp,
    assert_identical,
    decaying,
    fit,
    guarded,
    halted,
    held_out_loss,
    loader,
    make_batches,
    make_trainer,
    one_line,
    ours,
    sgd,
    training_state,
    without,
)

SPIKES = {"rollback_on_spike": True}

# Finite gradients are applied


class Tagger(Model):
    def __init__(self):
        super().__init__(adam, decaying)
        self.net = nn.Linear(4, 4)

    def loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


@pytest.mark.parametrize(
    ("empty", "options"),
    [
        (range(13, 120, 3), {"accumulate_grad_batches": 4, "precision": "16-mixed"}),
        (range(80), {}),
        (range(30, 120), {}),
        ([index for index in range(120) if index % 10], {}),
    ],
    ids=["scattered", "labels begin late", "labels end early", "most"],
)
def test_batches_without_labels_change_nothing(empty, options):
    made = [
        (x, x.argmax(1).fill_(-100) if at in empty else x.argmax(1)) for at, (x, *_) in enumerate(make_batches(120))
    ]
    actual = training_state(fit(Tagger(), made, guard := NanGuardCallback(), **options))
    assert_identical(actual, training_state(fit(Tagger(), made, **options)))
    assert "Applied the update" in one_line(guard.incidents[0])


def test_a_run_whose_every_loss_is_nan_trains_on_with_a_red_verdict(caplog):
    class Always(Model):
        def loss(self, batch):
            return super().loss(batch) + batch[0][:0].mean()

    def run(*callbacks):
        return training_state(fit(Always(), make_batches(30), *callbacks, plugins=[amp(2.0**18)]))

    assert_identical(run(guard := NanGuardCallback()), run())
    assert guard.stats.overflows
    assert "In trouble" in caplog.messages[-1]


@pytest.mark.parametrize("kind", [Model, Manual])
def test_a_nan_loss_is_kept_out_of_the_means(kind):
    class WithATerm(kind):
        def loss(self, batch):
            loss = super().loss(batch) + batch[0][: self.trainer.fit_loop.batch_idx % 2].mean()
            losses.extend([loss.item()] * (not is_replaying()))
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1)
            return loss

    losses = []
    trainer = fit(WithATerm(batch_norm=True), make_batches(10), NanGuardCallback())
    assert trainer.callback_metrics["loss"] == pytest.approx(sum(losses[1::2]) / 5)


def clean(optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad.nan_to_num_(0, 0, 0)


class InClipping(Model):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.log("clipped", 1.0)
        clean(optimizer)


class InfiniteSlope(Model):
    def __init__(self):
        super().__init__()
        self.zero = nn.Parameter(torch.zeros(1))

    def loss(self, batch):
        return super().loss(batch) + (self.zero - self.zero.detach()).sqrt().sum()


@pytest.mark.parametrize(
    ("kind", "faults", "options"),
    [
        (InClipping, dict.fromkeys(range(0, 20, 2), "backward"), {}),
        (InfiniteSlope, {}, {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}),
    ],
)
def test_gradients_that_clipping_cleans_are_applied(kind, faults, options, recwarn):
    made, guard = make_batches(20, faults), NanGuardCallback()
    assert_identical(training_state(fit(kind(), made, guard, **options)), training_state(fit(kind(), made, **options)))
    assert (guard.stats.faults, sum("Your clipping makes it finite" in text for text in ours(recwarn))) == (0, 1)


def test_clipping_that_keeps_a_history_never_sees_a_skipped_step():
    class AutoClip(Model):
        def __init__(self):
            super().__init__()
            self.norms = []

        def configure_gradient_clipping(self, optimizer, **options):
            self.norms.append(nn.utils.get_total_norm([weight.grad for weight in self.parameters()]).item())
            nn.utils.clip_grad_norm_(self.parameters(), sum(self.norms) / len(self.norms), error_if_nonfinite=True)

    made, model, plain = make_batches(9, {4: "backward"}), AutoClip(), AutoClip()
    guarded(model, made)
    fit(plain, without(made, [4]))
    assert_identical((model.state_dict(), model.norms), (plain.state_dict(), plain.norms))


def test_clipping_that_makes_nan_is_a_fault():
    class Spoils(Model):
        def configure_gradient_clipping(self, optimizer, **options):
            self.net[0].bias.grad *= math.nan if self.global_step == 4 else 1

    made, model, plain = make_batches(9), Spoils(), Model()
    guard = guarded(model, made)
    fit(plain, without(made, [4]))
    assert_identical(model.state_dict(), plain.state_dict())
    assert "until `configure_gradient_clipping` ran" in one_line(guard.incidents[0])


def test_an_optimizer_that_cleans_for_itself_is_halted_with_a_hint():
    class Cleaning(torch.optim.SGD):
        def step(self, closure):
            closure()
            clean(self)
            super().step()

    made = make_batches(60, dict.fromkeys(range(2, 60), "backward"))
    assert 'action="warn"' in one_line(halted(Model(partial(Cleaning, lr=0.01)), made))
    assert guarded(Model(partial(Cleaning, lr=0.01)), made, guard={"action": "warn"}).stats.skipped_steps == 0


# Overflows


def test_a_healthy_fp16_run_is_never_replayed(caplog):
    class Learner(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * rollouts.get_nowait()

    def run(*callbacks):
        for index in range(40):
            rollouts.put(300 if index in (20, 30) else 1)
        return training_state(fit(Learner(adam), make_batches(40), *callbacks, plugins=[amp(2.0**18)]))

    rollouts = queue.Queue()
    assert_identical(run(guard := NanGuardCallback()), run())
    assert guard.stats.overflows > 2 > guard.stats.faults
    assert "left to the AMP scaler" in caplog.text


def test_a_gradient_that_is_nan_at_any_scale_is_found_once_the_scale_has_sunk():
    history, made = History(), make_batches(20, dict.fromkeys(range(1, 18, 2), "backward"))
    guard = guarded(Model(), made, history, plugins=[amp(256.0)])
    assert [state["scaler"]["scale"] for state in history.states[2::2]] == [128, 64, 32, 16, 8, 4, 256, 256, 256]
    assert (guard.stats.overflows, guard.stats.faults, guard.incidents[0].cause.op) == (6, 3, "sqrt")


def test_a_summed_loss_may_settle_under_a_scale_of_1():
    class Summed(Model):
        def loss(self, batch):
            return 1e6 * super().loss(batch)

    def run(*callbacks):
        return training_state(fit(Summed(adam), make_batches(30), *callbacks, precision="16-mixed"))

    assert_identical(state := run(guard := NanGuardCallback()), run())
    assert (state["scaler"]["scale"] < 1, guard.stats.faults) == (True, 0)


# Outsized gradients, and losses that rise


def scaled_from(step, count, factor, until=math.inf, faults=None):
    made = make_batches(count, faults)
    return [(x, y * factor if step <= index < until else y, gate) for index, (x, y, gate) in enumerate(made)]


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"plugins": [amp(2.0**-4)]}])
def test_an_outsized_gradient_is_skipped(options):
    made, model, plain = scaled_from(20, 30, 1e4, until=24), Model(), Model()
    guard = guarded(model, made, guard=SPIKES, **copy.deepcopy(options))
    fit(plain, without(made, range(20, 24)), **copy.deepcopy(options))
    assert_identical(model.state_dict(), plain.state_dict())
    assert guard.incidents[0].cause.phase == "outlier"


def test_a_line_search_may_try_what_it_likes():
    def run(*callbacks):
        model = Model(partial(torch.optim.LBFGS, lr=300, max_iter=3, line_search_fn="strong_wolfe"))
        fit(model, make_batches(12), *callbacks)
        return model.state_dict()

    assert_identical(run(NanGuardCallback()), run())


@pytest.mark.parametrize("action", ["rollback", "halt", "warn"])
def test_a_new_task_is_the_new_level(action, caplog):
    made, model, plain = scaled_from(40, 160, 20), Model(adam), Model(adam)
    guard = guarded(model, made, guard={"action": action} | SPIKES)
    fit(plain, made)
    assert_identical(model.state_dict(), plain.state_dict())
    assert guard.incidents == []
    assert "0 rollbacks. No faults" in caplog.messages[-1]


def test_bad_data_after_a_new_task_costs_no_progress():
    made, model, plain = (
        scaled_from(40, 100, 20, faults=dict.fromkeys(range(70, 85), "forward")),
        Model(adam),
        Model(adam),
    )
    guard = guarded(model, made, ModelCheckpoint(every_n_train_steps=11))
    fit(plain, without(made, range(70, 85)))
    assert_identical(model.state_dict(), plain.state_dict())
    assert [incident.cause.op for incident in guard.incidents] == [None, "log"]


def kicked(at=70):
    """Adam at a far higher rate from one step on. Its gradients stay finite, and of a usual size."""
    return Model(
        adam,
        lambda optimizer: LambdaLR(optimizer, lambda step: 300 if at <= step < at + 3 else 0.1 if step > at else 1),
    )


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"plugins": [amp(16.0)]}])
def test_a_lost_run_is_rolled_back_with_its_rate_cut(options):
    made, model = make_batches(170 * options.get("accumulate_grad_batches", 1)), kicked()
    (incident,) = guarded(model, made, guard=SPIKES, **options).incidents
    assert (incident.action, incident.cause.phase, incident.samples) == ("rollback", "divergence", ())
    assert "to step 64," in one_line(incident)
    assert "learning rate is the likely cause" in one_line(incident)
    assert "goes on at 0.0001. Next time, set 0.001 in place of 0.01" in one_line(incident)
    assert held_out_loss(model) < 0.2


@pytest.mark.parametrize("steps", [77, 98])
def test_a_run_that_is_lost_at_its_end_saves_the_restored_weights(steps):
    model, saver = kicked(), ModelCheckpoint()
    guarded(model, make_batches(steps), saver, guard=SPIKES)
    assert held_out_loss(model) < 0.2
    assert_identical(torch.load(saver.best_model_path, weights_only=True)["state_dict"], model.state_dict())


@pytest.mark.parametrize("keywords", [{}, {"action": "warn"} | SPIKES, {"diagnose": False} | SPIKES], ids=str)
def test_a_lost_run_that_is_only_warned_of(keywords, caplog):
    model, plain = kicked(), kicked()
    (incident,) = guarded(model, make_batches(170), guard=keywords).incidents
    fit(plain, make_batches(170))
    assert_identical(model.state_dict(), plain.state_dict())
    assert (incident.action, incident.cause.phase) == ("warn", "divergence")
    assert "loss has risen from" in caplog.messages[-1]
    assert ("In trouble" in caplog.messages[-1]) == ("action" in keywords)


def test_a_lost_run_halts_with_its_best_state():
    error = halted(model := kicked(), make_batches(170), guard={"action": "halt"} | SPIKES)
    assert (error.incident.cause.phase, held_out_loss(model) < 0.2) == ("divergence", True)


def test_a_rate_that_is_far_too_high_blames_no_sample():
    guard = guarded(model := Model(partial(sgd, lr=2.0)), make_batches(250))
    assert {(incident.cause.phase, incident.samples) for incident in guard.incidents} == {("divergence", ())}
    assert held_out_loss(model) < held_out_loss(Model()) / 3


def test_a_schedule_that_goes_below_zero_is_named():
    model = Model(adam, lambda optimizer: LambdaLR(optimizer, lambda step: 1 - step / 60))
    assert "schedule is too short" in one_line(guarded(model, make_batches(150), guard=SPIKES).incidents[0])


class Bootstraps(Model):
    """As in Q-learning, its targets come from a copy of itself, and spread out as their values grow."""

    def __init__(self, target_is):
        super().__init__(partial(adam, lr=0.05))
        self.target = copy.deepcopy(self.net).requires_grad_(target_is != "frozen")

    def loss(self, batch):
        x, _, gate = batch
        future = self.target(x).detach() * (torch.arange(6) % 3 > 0)[:, None]
        return F.mse_loss(self.gate(self.net(x), gate), 1 + 1.6 * future)

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx % 10 == 0:
            self.target.load_state_dict(self.net.state_dict())


@pytest.mark.parametrize("target_is", ["frozen", "without gradients"])
def test_a_target_network_belongs_to_the_task(target_is):
    assert guarded(Bootstraps(target_is), make_batches(200), guard=SPIKES).incidents == []


def test_a_run_with_several_optimizers_is_not_judged_by_its_losses():
    guard = guarded(Manual(), make_batches(150, dict.fromkeys(range(130, 145), "forward")), Sabotage([30], 0.7))
    assert guard.stats.rollbacks == 0


# Halting, and what lives beside the guard


def test_a_bad_shard_is_passed_over():
    made, model, plain = make_batches(320, dict.fromkeys(range(160, 310), "input")), Model(), Model()
    guarded(model, made)
    fit(plain, without(made, range(160, 310)))
    assert_identical(model.state_dict(), plain.state_dict())


def test_a_requeued_job_goes_on_from_the_halt():
    def job(made):
        note = LambdaCallback(on_train_start=lambda trainer, module: starts.append(trainer.global_step))
        saver = ModelCheckpoint("saved", save_last=True)
        fit(Model(), made, NanGuardCallback(fault_window=6), note, saver, max_epochs=2, ckpt_path="last")

    starts = []
    with pytest.raises(TrainingHaltedError) as halt:
        job(make_batches(30, dict.fromkeys(range(9, 30), "input")))
    job(make_batches(30))
    assert starts == [0, torch.load(halt.value.checkpoint_path, weights_only=True)["global_step"]] == [0, 13]


def test_early_stopping_counts_anew_after_a_rollback():
    class Validated(Model):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", self.loss(batch))

    stop, waits = EarlyStopping("val_loss", patience=99), {}
    note = LambdaCallback(on_train_batch_start=lambda trainer, *_: waits.update({trainer.global_step: stop.wait_count}))
    trainer = make_trainer(NanGuardCallback(), stop, note, Sabotage([30], 5.0), Sabotage([45]), val_check_interval=5)
    trainer.fit(Validated(adam), loader(make_batches(50)), loader(make_batches(2, seed=1)))
    assert waits[45] > waits[48] == waits[25]


def test_the_learning_rate_finder_draws_the_same_curve():
    def curve(*callbacks):
        (model := Model()).lr = 0.1
        finder = Tuner(make_trainer(*callbacks)).lr_find(
            model, loader(make_batches(60)), max_lr=1e4, num_training=60, early_stop_threshold=None
        )
        return torch.tensor(finder.results["loss"])

    torch.testing.assert_close(curve(guard := NanGuardCallback()), curve(), rtol=0, atol=0, equal_nan=True)
    (model := Model()).lr = 0.1
    fit(model, make_batches(60), LearningRateFinder(max_lr=1e4, num_training_steps=50), guard)
    assert guard.incidents == []
