"""The promises hold however the training loop is set up."""

import math
from contextlib import ExitStack
from functools import partial

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch._dynamo.testing import CompileCounter

from lightning_nanguard import ActivationMonitor, GradientMonitor, KeepInFloat32, NanGuardCallback, replay
from lightning_nanguard.runtime.patching import patch
from tests.helpers import (
    BAD_ROW,
    Gate,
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
    is_finite,
    line_of,
    loader,
    make_batches,
    make_trainer,
    read_scalars,
    sgd,
    training_state,
    without,
)


class Returning(Model):
    def training_step(self, batch, batch_idx):
        return None if batch[1][0] > 1 else {"loss": self.loss(batch), "extra": 1}


class Iterating(Model):
    def training_step(self, dataloader_iter):
        batch, *_ = next(dataloader_iter)
        return self.loss(batch)


class Sparse(Model):
    def __init__(self):
        super().__init__(partial(sgd, momentum=0))
        self.table = nn.Embedding(2, 4, sparse=True)

    def loss(self, batch):
        x, y, gate = batch
        return super().loss((x + self.table((y[:, 0] > 0).long()), y, gate))


class Complex(Model):
    def __init__(self):
        super().__init__(adam)
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def loss(self, batch):
        return super().loss(((batch[0] * self.phase).real, *batch[1:]))


class Tied(Model):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1))
        self.net[2].weight = self.net[0].weight


class Lazy(Model):
    def __init__(self):
        super().__init__()
        self.net[0], self.net[1] = nn.LazyLinear(8), nn.LazyBatchNorm1d()


class Scripted(Model):
    def __init__(self):
        super().__init__(batch_norm=True)
        self.net[1] = torch.jit.script(self.net[1])


class Untoggled(Manual):
    """Lightning 2.5 cannot compile `toggle_model`."""

    def toggled(self, optimizer):
        return torch.enable_grad()


class RawOptimizers(Untoggled):
    def optimizers(self):
        return super().optimizers(use_pl_optimizer=False)


class ManualClosure(Model):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            optimizer.zero_grad()
            self.manual_backward(loss := self.loss(batch))
            return loss

        optimizer = self.optimizers()
        self.log("loss", optimizer.step(closure=closure))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


lbfgs = partial(torch.optim.LBFGS, lr=0.1, max_iter=3)
MODELS = {
    "manual": lambda: Manual(scheduler=decaying, batch_norm=True),
    "manual, raw optimizers": lambda: RawOptimizers(scheduler=decaying, batch_norm=True),
    "manual, with a closure": ManualClosure,
    "lbfgs": lambda: Model(lbfgs, batch_norm=True),
    "sparse": Sparse,
    "complex": Complex,
    "tied": Tied,
    "lazy": Lazy,
    **({"TorchScript": Scripted} if hasattr(torch.jit, "script") else {}),
    "none or a dict": Returning,
    "dataloader_iter": Iterating,
    "compiled": lambda: compiled(Model(batch_norm=True)),
    "compiled, manual": lambda: compiled(Untoggled()),
}


@pytest.mark.parametrize("name", MODELS)
def test_watch_skip_diagnose_and_roll_back(name):
    faults = {2: "forward", 5: "backward", 6: "input"}
    made = make_batches(12, faults)
    for index in (*faults, 9, 10):
        made[index][1][0] = 0  # `Returning` must not sit these out.
    expected = training_state(fit(MODELS[name](), without(made, faults)))
    assert is_finite(expected["model"])
    assert_identical(training_state(fit(MODELS[name](), without(made, faults), NanGuardCallback())), expected)

    guard = NanGuardCallback()
    assert_identical(training_state(fit(MODELS[name](), made, guard)), expected)
    assert (guard.stats.steps, guard.stats.faults) == (12, 3)
    found = [(each.total_batch_idx, each.cause.op, each.cause.line) for each in guard.incidents]
    assert found == [(2, "log", line_of("forward culprit")), (5, "sqrt", line_of("backward culprit")), (6, None, None)]

    guard = NanGuardCallback(snapshot_every_n_steps=2)
    trainer = fit(MODELS[name](), made, guard, Sabotage([9]))
    assert guard.stats.rollbacks == 1
    assert is_finite(training_state(trainer)["model"])


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("failing", [3, 4, 5])
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_accumulation_skips_the_whole_step_and_names_the_micro_batch(fault, failing, precision):
    def run(made, *callbacks):
        options = {"plugins": [amp(1.0, backoff_factor=1 - 1e-9)]} if precision == "16-mixed" else {}
        model = Model(adam, decaying, batch_norm=True)
        return training_state(fit(model, made, *callbacks, accumulate_grad_batches=3, **options))

    made, guard = make_batches(11, {failing: fault}), NanGuardCallback()
    actual, expected = run(made, guard), run(without(made, [3, 4, 5]))
    assert_identical(actual | {"scaler": 0}, expected | {"scaler": 0})
    (incident,) = guard.incidents
    assert (incident.total_batch_idx, incident.global_step, incident.cause.phase) == (failing, 1, fault)
    assert (guard.stats.steps, guard.stats.faults) == (4, 1)


def test_validation_and_checkpoints_in_the_middle_of_a_faulty_step_see_no_trace():
    class Validating(Model):
        def validation_step(self, batch, batch_idx):
            losses.append(self.loss(batch))

        def val_dataloader(self):
            return loader(make_batches(1))

    losses, made, guard = [], make_batches(9, {3: "input"}), NanGuardCallback()
    trainer = fit(Validating(batch_norm=True), made, guard, accumulate_grad_batches=3, val_check_interval=1)
    assert is_finite(losses)
    assert (guard.stats.faults, guard.stats.rollbacks, guard.incidents[0].total_batch_idx) == (1, 0, 3)
    expected = fit(Model(batch_norm=True), without(made, [3, 4, 5]), accumulate_grad_batches=3)
    assert_identical(training_state(trainer), training_state(expected))


def test_manual_accumulation_and_clipping_by_value():
    class Clipping(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            bias = self.net[4].bias
            self.manual_backward((bias - bias.detach() + batch[2].min()).sqrt().sum())  # The slope is inf, not NaN.
            if batch_idx % 2:
                self.clip_gradients(self.optimizers(), 0.1, "value")
                self.optimizers().step()
                self.optimizers().zero_grad()

    made, guard = make_batches(6, {2: "forward"}), NanGuardCallback()
    assert_identical(training_state(fit(Clipping(), made, guard)), training_state(fit(Clipping(), made)))
    assert (guard.stats.steps, guard.stats.faults) == (3, 0)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_fault_in_the_second_optimizer_is_replayed_without_a_step(precision):
    class SecondFails(Manual):
        def training_step(self, batch, batch_idx):
            first, second = self.optimizers()
            for optimizer, loss in (
                (second, lambda: F.mse_loss(self.critic(batch[0]), batch[1])),
                (first, partial(self.loss, batch)),
            ):
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()
                self.untoggle_optimizer(optimizer)
            self.log("after", 1.0)

    def run(diagnose):
        guard = NanGuardCallback(diagnose=diagnose, save_reproductions=1)
        made = make_batches(9, dict.fromkeys(range(3, 6), "forward"))
        trainer = fit(SecondFails(), made, guard, precision=precision)
        assert (guard.stats.steps, guard.stats.faults, guard.stats.rollbacks, trainer.global_step) == (9, 3, 0, 18)
        return training_state(trainer), guard.incidents[0]

    state, incident = run(True)
    assert_identical(state, run(False)[0])
    assert incident.cause.op == replay(incident.path, SecondFails()).op == "log"


def test_lbfgs_takes_back_the_moves_before_a_late_fault():
    class FailsLate(Model):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += batch_idx == 2
            return self.loss(batch) * (math.nan if batch_idx == 2 and self.calls > 1 else 1)

    made, guard = make_batches(5), NanGuardCallback()
    assert_identical(
        training_state(fit(FailsLate(lbfgs), made, guard)), training_state(fit(Model(lbfgs), without(made, [2])))
    )
    assert guard.stats.faults == 1


@pytest.mark.parametrize("how", ["unfrozen", "added"])
def test_parameters_that_join_in_mid_run(how):
    class Growing(Model):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 4:
                if how == "added":
                    self.extra = nn.BatchNorm1d(4)
                self.extra.requires_grad_(True)
                self.trainer.optimizers[0].add_param_group({"params": self.extra.parameters()})

        def loss(self, batch):
            return super().loss((self.extra(batch[0]), *batch[1:]))

        def configure_optimizers(self):
            return adam(self.net.parameters())

    model = Growing()
    model.extra = nn.Identity() if how == "added" else nn.BatchNorm1d(4).requires_grad_(False)
    history, guard = History(), NanGuardCallback()
    fit(model, make_batches(12, {6: "input"}), guard, Sabotage([8]), history)
    assert "extra.weight" in guard.incidents[0].parameters
    assert (guard.incidents[0].cause.phase, guard.incidents[0].cause.rows) == ("input", (BAD_ROW,))
    assert_identical(history.states[7], history.states[6])
    assert_identical(history.states[10]["model"]["extra.weight"], torch.ones(4))
    assert is_finite(model.state_dict())


@pytest.mark.parametrize("kind", [Model, Untoggled])
def test_a_healthy_compiled_run_is_compiled_as_it_is_without_the_guard(kind):
    def compilations(*callbacks):
        torch.compiler.reset()
        counter = CompileCounter()
        fit(torch.compile(kind(optimizer=adam, batch_norm=True), backend=counter), make_batches(8), *callbacks)
        return counter.frame_count, counter.op_count

    with pytest.warns(UserWarning, match="cannot see into the model, which is compiled"):
        assert (
            compilations(NanGuardCallback(snapshot_every_n_steps=2), ActivationMonitor(every_n_steps=2))
            == compilations()
        )


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="this Lightning has no EMA callback")
def test_an_ema_passes_over_faults_and_is_rolled_back():
    def final_weights(made, *callbacks):
        ema = pl.callbacks.EMAWeightAveraging(decay=0.5)
        return training_state(fit(Model(batch_norm=True), made, *callbacks[:-1], ema, *callbacks[-1:]))["model"]

    made, guard = make_batches(10, {4: "input"}), NanGuardCallback()
    assert_identical(final_weights(made, guard), final_weights(without(made, [4])))
    assert guard.incidents[0].cause.phase == "input"
    made = make_batches(10)
    assert_identical(final_weights(made, Sabotage([2]), NanGuardCallback()), final_weights(made[4:]))


def test_swa_with_a_faulty_batch_in_its_batch_norm_epoch_and_a_rollback():
    def run(made, *callbacks):
        swa = StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=2, annealing_epochs=1, device=None)
        return training_state(fit(Model(batch_norm=True), made, swa, *callbacks, max_epochs=4))["model"]

    made = make_batches(6, {2: "input"})
    assert_identical(run(without(made, [2]), NanGuardCallback()), run(without(made, [2])))
    guard = NanGuardCallback(snapshot_every_n_steps=3)
    assert is_finite(run(made, guard, Sabotage([17])))
    assert (guard.stats.rollbacks, guard.incidents[0].cause.phase) == (1, "input")


def test_a_rollback_to_before_swa_began_does_not_end_with_untrained_weights():
    history, swa = History(), StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=3, device=None)
    model, guard = Model(), NanGuardCallback(snapshot_every_n_steps=8)
    fit(model, make_batches(6), swa, guard, Sabotage([15]), history, max_epochs=3)
    assert guard.stats.rollbacks == 1
    assert_identical(dict(model.state_dict()), history.states[8]["model"])


def test_lazy_weights_are_part_of_the_starting_state():
    def ruin(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 2:
            module.net[0].weight.data.fill_(math.nan)

    assert guarded(Lazy(), make_batches(6), LambdaCallback(on_train_batch_end=ruin)).stats.rollbacks == 1


def test_the_learning_rate_finder_may_diverge():
    def find(*callbacks):
        model, trainer = Model(), make_trainer(*callbacks)
        options = {"max_lr": 1e9, "num_training": 30, "early_stop_threshold": None, "update_attr": False}
        losses = Tuner(trainer).lr_find(model, loader(make_batches(40)), **options).results["loss"]
        trainer.fit(model, loader(make_batches(5, {3: "input"} if callbacks else None)))
        return str(losses)

    guard = NanGuardCallback()
    assert find(guard) == find()
    assert (guard.stats.steps, guard.stats.faults, guard.stats.rollbacks) == (5, 1, 0)


def test_fast_dev_run_and_barebones():
    assert guarded(Model(), make_batches(5, {1: "input"}), fast_dev_run=3, logger=True).stats.faults == 1
    assert guarded(Model(), make_batches(5, {1: "input"}), barebones=True).stats.faults == 1


def test_a_second_fit_goes_on_with_the_same_trainer_and_starts_anew_with_another():
    class Testable(Model):
        def test_step(self, batch, batch_idx):
            return self.loss(batch)

    model, made, guard = Testable(), make_batches(4, {1: "forward"}), NanGuardCallback()
    saver = ModelCheckpoint(save_top_k=-1)
    trainer = fit(model, made, guard, saver)
    first_checkpoint = saver.best_model_path
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, loader(made))
    trainer.test(model, loader(made), ckpt_path=first_checkpoint, verbose=False)
    assert (guard.stats.steps, guard.incidents[0].count) == (8, 2)
    fit(Model(), made, guard)
    assert (guard.stats.steps, guard.incidents[0].count) == (4, 1)


def test_an_epoch_that_is_cut_short_in_the_middle_of_a_step():
    class Impatient(Model):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    made = make_batches(6, {2: "input"})
    trainer = fit(Impatient(batch_norm=True), made, NanGuardCallback(), accumulate_grad_batches=2, max_epochs=2)
    expected = fit(Model(batch_norm=True), made[:2], accumulate_grad_batches=2, max_epochs=2)
    assert_identical(training_state(trainer), training_state(expected))


def test_the_pytorch_lightning_namespace():
    class Legacy(pytorch_lightning.LightningModule):
        loss, training_step = Model.loss, Model.training_step

        def __init__(self):
            super().__init__()
            self.net, self.gate = Model().net, Gate()

        def configure_optimizers(self):
            return sgd(self.parameters())

    def ruin(trainer, module, outputs, batch, batch_idx):
        if batch_idx == 4:
            module.net[0].bias.data.fill_(math.nan)

    guard = NanGuardCallback(save_reproductions=1)
    others = [GradientMonitor(), ActivationMonitor(), KeepInFloat32(modules=["gate"])]
    others.append(pytorch_lightning.callbacks.LambdaCallback(on_train_batch_end=ruin))
    board = pytorch_lightning.loggers.TensorBoardLogger("logs")
    fit(Legacy(), make_batches(8, {2: "forward"}), guard, *others, namespace=pytorch_lightning, logger=board)
    assert read_scalars(board.log_dir)["nanguard/rollbacks"] == {2: 0, 5: 1}
    assert replay(guard.incidents[0].path, Legacy()).op == "log"
    assert pytorch_lightning.Trainer(callbacks=guard, logger=False).callbacks[0] is guard


def test_the_guard_can_join_a_run_whose_scale_has_collapsed_and_leave_it_again():
    poisoned = make_batches(200, dict.fromkeys(range(200), "input"))
    trainer = fit(Model(), poisoned, plugins=[amp()])
    assert trainer.precision_plugin.scaler.get_scale() == 0
    trainer.save_checkpoint("collapsed.ckpt")

    model, made, guard = Model(), make_batches(200), NanGuardCallback()
    with pytest.warns(UserWarning, match="the loss scale starts at 0"):
        trainer = fit(model, made, guard, plugins=[amp()], ckpt_path="collapsed.ckpt", max_epochs=2)
    assert guard.stats.faults == 0
    assert model.loss(made[0]) < 0.1
    trainer.save_checkpoint("guarded.ckpt")
    assert fit(Model(), made, plugins=[amp()], ckpt_path="guarded.ckpt", max_steps=405, max_epochs=4).global_step == 405


def test_weights_that_a_start_hook_loads_are_the_starting_state():
    model, history = Model(), History()
    load = LambdaCallback(on_train_start=lambda trainer, module: module.net[0].bias.data.fill_(7))
    fit(model, make_batches(4), NanGuardCallback(), load, Sabotage([1]), history)
    assert_identical(history.states[3]["model"], history.states[0]["model"])


def test_deepspeed_is_refused_at_set_up():
    class DeepSpeedStrategy(pl.strategies.SingleDeviceStrategy):
        """The real one cannot be built without the `deepspeed` package and a GPU."""

    assert pl.strategies.DeepSpeedStrategy.__name__ == DeepSpeedStrategy.__name__
    with pytest.raises(ValueError, match="NanGuardCallback does not support DeepSpeed"):
        guarded(Model(), make_batches(1), strategy=DeepSpeedStrategy())


def test_a_bad_first_batch_leaves_lazy_statistics_fresh():
    guard = guarded(model := Lazy(), make_batches(4, {0: "input"}))
    assert (guard.stats.skipped_steps, guard.stats.rollbacks, model.net[1].num_batches_tracked) == (1, 0, 3)
    assert is_finite(model.state_dict())


def test_a_patched_step_still_shows_lightning_that_it_takes_no_batch_idx():
    class Short(Model):
        @torch.enable_grad()
        def training_step(self, batch):
            return self.loss(batch)

    with ExitStack() as stack:
        patch(stack, model := Short(), lambda original, *args: original(*args), "training_step")
        assert fit(model, make_batches(2)).global_step == 2
