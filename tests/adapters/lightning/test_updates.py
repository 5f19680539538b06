"""A healthy run is untouched, and a faulty batch leaves no trace."""

import contextlib
import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torchmetrics import CatMetric, MeanSquaredError, RunningMean

from lightning_nanguard import ActivationMonitor, GradientMonitor, LossScaleMonitor, NanGuardCallback
from lightning_nanguard.runtime.patching import Patch
from tests.helpers import (
    BAD_ROW,
    PRECISIONS,
    Model,
    adam,
    amp,
    assert_identical,
    decaying,
    fit,
    guarded,
    is_finite,
    loader,
    make_batches,
    make_trainer,
    sgd,
    training_state,
    without,
)

OPTIMIZERS = {"sgd": sgd, "adam": adam, "fused sgd": partial(sgd, fused=True), "fused adam": partial(adam, fused=True)}
CLIPPINGS = {
    None: {},
    "norm": {"gradient_clip_val": 0.5},
    "value": {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
}
SETUPS = [
    (precision, optimizer, clipping)
    for precision in PRECISIONS
    for optimizer in OPTIMIZERS
    for clipping in CLIPPINGS
    if not ("fused" in optimizer and clipping and "mixed" in precision)  # Lightning refuses these.
    if not (optimizer == "fused sgd" and precision in ("16-true", "bf16-true"))  # It updates nothing on a CPU.
]


@pytest.mark.parametrize(("precision", "optimizer", "clipping"), SETUPS)
def test_bit_for_bit(precision, optimizer, clipping):
    def run(made, *callbacks):
        model = Model(OPTIMIZERS[optimizer], decaying, batch_norm=True)
        return training_state(fit(model, made, *callbacks, precision=precision, **CLIPPINGS[clipping]))

    # Under a scaler, a finite loss with a non-finite gradient is a routine overflow.
    faults = {0: "input", 4: "forward", 5: "input", 9: "forward" if precision == "16-mixed" else "backward"}
    made = make_batches(12, faults)
    unguarded = run(without(made, faults))
    assert is_finite(unguarded)
    assert_identical(run(without(made, faults), NanGuardCallback(snapshot_every_n_steps=3)), unguarded)
    guard = NanGuardCallback(snapshot_every_n_steps=3)
    assert_identical(run(made, guard), unguarded)
    assert (guard.stats.steps, guard.stats.faults, guard.stats.skipped_steps) == (12, 4, 4)


@pytest.mark.parametrize("optimizer", ["adam", "fused adam"])
def test_overflows_go_as_they_would_without_any_of_the_callbacks(optimizer):
    def run(*callbacks):
        model = Model(OPTIMIZERS[optimizer], decaying, batch_norm=True, dropout=0.3)
        return training_state(fit(model, make_batches(30), *callbacks, plugins=[amp(2.0**20, growth_interval=4)]))

    guard = NanGuardCallback()
    assert_identical(run(guard), run())
    assert_identical(run(LossScaleMonitor(), GradientMonitor(), ActivationMonitor(every_n_steps=2)), run())
    assert guard.stats.overflows == guard.stats.skipped_steps > 5
    assert not guard.incidents


def test_fused_sgd_starts_with_clean_momentum_after_an_overflow():
    def run(optimizer, *callbacks):
        return training_state(fit(Model(optimizer), make_batches(12), *callbacks, plugins=[amp(2.0**20)]))["model"]

    torch.testing.assert_close(run(OPTIMIZERS["fused sgd"], NanGuardCallback()), run(sgd), rtol=0, atol=1e-3)


@pytest.mark.parametrize("hold", [False, True])
def test_schedulers_wait_on_overflows_only_if_asked(hold):
    guard = NanGuardCallback(hold_scheduler_on_overflow=hold)
    trainer = fit(Model(scheduler=decaying), make_batches(12), guard, plugins=[amp(2.0**20)])
    assert guard.stats.overflows > 0
    assert training_state(trainer)["schedulers"] == [(12 - hold * guard.stats.overflows, 1)]


def test_a_loss_that_overflows_only_once_scaled_is_no_fault():
    class HalfLoss(Model):
        def training_step(self, batch, batch_idx):
            return (self.loss(batch) + 2).half().reshape(1)

    guard = guarded(HalfLoss(), make_batches(8), plugins=[amp(65536.0)])
    assert guard.stats.overflows > 0
    assert guard.stats.faults == 0


def test_gradients_whose_norm_overflows_are_still_finite():
    class Steep(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * 1e25

    assert guarded(Steep(partial(sgd, lr=1e-27)), make_batches(4)).stats.skipped_steps == 0


def test_the_optimizer_is_never_entered_on_a_fault():
    class Counting(torch.optim.SGD):
        def step(self, closure):
            loss = closure()
            self.param_groups[0]["calls"] = self.param_groups[0].get("calls", 0) + 1
            return loss

    trainer = fit(Model(Counting), make_batches(5, {2: "input"}), NanGuardCallback())
    assert trainer.optimizers[0].param_groups[0]["calls"] == 4
    assert trainer.global_step == 5


def test_the_modules_own_hooks_still_see_gradients():
    class Curious(Model):
        def on_before_optimizer_step(self, optimizer):
            self.norms.append(self.net[0].weight.grad.norm().item())

    model = Curious()
    model.norms = []
    guarded(model, make_batches(3, {1: "input"}))
    assert [math.isnan(norm) for norm in model.norms] == [False, True, False]


@pytest.mark.parametrize("hook", ["on_after_backward", "on_before_optimizer_step"])
def test_gradients_that_another_hook_spoils_are_caught(hook):
    def spoil(trainer, module, *args):
        if trainer.global_step == 2:
            module.net[0].bias.grad[0] = math.inf

    spoiler, guard = pl.callbacks.LambdaCallback(**{hook: spoil}), NanGuardCallback()
    fit(Model(), make_batches(5), *([guard, spoiler] if hook == "on_after_backward" else [spoiler, guard]))
    assert (guard.stats.faults, guard.stats.rollbacks) == (1, 0)
    assert guard.incidents[0].parameters == ("net.0.bias",)


class Tracking(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()), persistent=False)
        self.register_buffer("mask", torch.tensor([0, -math.inf]))
        self.register_buffer("placeholder", torch.tensor(math.nan))

    def training_step(self, batch, batch_idx):
        self.mean = 0.9 * self.mean + 0.1 * batch[2].log().mean()  # culprit
        return self.loss((*batch[:2], torch.ones_like(batch[2])))


def test_a_buffer_that_turns_nonfinite_is_a_fault_even_with_a_finite_loss():
    model = Tracking()
    (incident,) = guarded(model, make_batches(5, {2: "forward"})).incidents
    assert model.mean == 0
    assert (incident.total_batch_idx, incident.cause.op, incident.cause.rows) == (2, "log", (BAD_ROW,))
    assert "buffer `mean`" in str(incident)


@pytest.mark.parametrize("start", [None, torch.empty(0), torch.zeros(2, 2)])
def test_a_mask_that_the_step_builds_is_no_fault(start):
    class Masking(Model):
        def training_step(self, batch, batch_idx):
            self.mask = torch.full((3 + batch_idx,) * 2, -math.inf).triu(1)
            return self.loss(batch)

    model = Masking()
    model.register_buffer("mask", start)
    assert not guarded(model, make_batches(4)).incidents


def test_a_running_metric_keeps_its_place():
    class Averaging(Model):
        def training_step(self, batch, batch_idx):
            self.recent.update(float(batch_idx))
            return self.loss(batch)

    model = Averaging()
    model.recent = RunningMean(window=3)
    guarded(model, make_batches(5, {3: "input"}))
    assert model.recent.compute().item() == pytest.approx((1 + 2 + 4) / 3)


def test_a_step_that_returns_none_for_nan_does_not_keep_its_poisoned_statistics():
    class Careful(Model):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            return loss if loss.isfinite() else None

    made = make_batches(6, {3: "input"})
    expected = training_state(fit(Model(batch_norm=True), without(made, [3]), precision="16-mixed"))
    trainer = fit(Careful(batch_norm=True), made, NanGuardCallback(), precision="16-mixed")
    assert_identical(training_state(trainer), expected)


class Logging(Model):
    def __init__(self):
        super().__init__()
        self.error, self.seen = MeanSquaredError(), CatMetric(nan_strategy=0.0)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.error(self.net(batch[0]), batch[1])
        self.seen.update(batch[1])
        self.log("loss", loss, on_step=True, on_epoch=True)
        self.log("last", loss)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.log("late", outputs["loss"], on_step=False, on_epoch=True)


@pytest.mark.parametrize(("faults", "accumulate"), [([0], 1), ([3], 1), ([7], 1), ([2], 2), ([7], 2)])
def test_epoch_means_and_torchmetrics_leave_the_faulty_step_out(faults, accumulate):
    def run(made, *callbacks):
        model, stopper = Logging(), EarlyStopping("loss_epoch", patience=9)
        trainer = fit(model, made, stopper, *callbacks, max_epochs=3, accumulate_grad_batches=accumulate)
        return trainer.current_epoch, dict(trainer.callback_metrics), model.seen.compute()

    made = make_batches(8, dict.fromkeys(faults, "input"))
    step = [index for index in range(8) if index // accumulate == faults[0] // accumulate]
    epochs, metrics, seen = run(made, NanGuardCallback())
    expected_epochs, expected_metrics, expected_seen = run(without(made, step))
    assert epochs == expected_epochs == 3
    assert is_finite(metrics)
    assert_identical(seen, expected_seen)
    for name in ("loss_epoch", "error", "late"):
        assert_identical(metrics[name], expected_metrics[name])


def test_warn_reports_and_changes_nothing():
    made = make_batches(20, {4: "backward"})
    guard = NanGuardCallback(action="warn")
    state = training_state(fit(Model(batch_norm=True), made, guard))
    torch.testing.assert_close(state, training_state(fit(Model(batch_norm=True), made)), rtol=0, atol=0, equal_nan=True)
    (incident,) = guard.incidents
    assert (incident.action, incident.cause.op, incident.total_batch_idx, incident.count) == ("warn", "sqrt", 4, 16)
    assert guard.stats.skipped_steps == guard.stats.rollbacks == 0


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_stays_attached_after_a_fit(fails):
    def attributes(trainer):
        owners = (trainer, trainer.strategy, trainer.precision_plugin, trainer.lightning_module)
        return [{name for name, value in vars(owner).items() if isinstance(value, Patch)} for owner in owners]

    def crash(*args):
        if fails:
            raise KeyError

    trainer = make_trainer(NanGuardCallback(), pl.callbacks.LambdaCallback(on_train_epoch_end=crash), plugins=[amp()])
    with contextlib.suppress(KeyError):
        trainer.fit(Model(), loader(make_batches(3, {2: "input"})))
    assert attributes(trainer) == [set()] * 4
