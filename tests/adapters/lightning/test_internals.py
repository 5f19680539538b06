"""Pins each private name of Lightning, so that an upgrade that breaks one points straight at it."""

import inspect
import re
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import nn

from lightning_nanguard.adapters.lightning import internals
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.runtime.internals import add_summary
from lightning_nanguard.runtime.patching import Patch
from tests.helpers import History, Manual, Model, fit, loader, make_batches, make_trainer, read_scalars


def test_the_loops_counters():
    def look(trainer, module, *args):
        seen.append((internals.logger_step(trainer), internals.current_hook(module)))

    seen = []
    fit(Model(), make_batches(3), LambdaCallback(on_after_backward=look), accumulate_grad_batches=2)
    assert seen == [(0, "on_after_backward"), (0, "on_after_backward"), (1, "on_after_backward")]


@pytest.mark.parametrize("kind", [Model, Manual])
def test_moving_the_trainer_to_another_position(kind):
    def position():
        return trainer.fit_loop.total_batch_idx, trainer.fit_loop.batch_idx, trainer.current_epoch, trainer.global_step

    trainer = fit(kind(), make_batches(2))
    before = position()
    with internals.at_position(trainer, Position(7, 3, 2, 5)):
        assert position() == (7, 3, 2, 5)
    assert position() == before
    assert internals.step_counter(trainer).completed == trainer.global_step
    assert internals.attached_trainer(trainer.lightning_module) is trainer


def test_setting_the_progress():
    internals.set_progress(trainer := fit(Model(), make_batches(2)), 7, 70)
    assert (trainer.current_epoch, trainer.global_step) == (7, 70)


def test_only_hyperparameters_that_are_meant_for_loggers_are_read():
    model = Model()
    model.save_hyperparameters({"head": {"width": 3}})
    trainer = fit(model, make_batches(1))
    assert internals.logged_hyperparameters(trainer) == {"head/width": 3}
    model.save_hyperparameters({"token": "secret"}, logger=False)
    assert internals.logged_hyperparameters(trainer) == {}


def test_logged_values_replace_their_tensors():
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            self.log("value", float(batch_idx + 1), on_step=True, on_epoch=True, batch_size=1)
            (result,) = internals.logged_results(self.trainer).values()
            kept.append((result.value, result.cumulated_batch_size))
            states.append(internals.result_state(result))
            if batch_idx == 1:
                internals.rewind_result(result, states[0])
            return self.loss(batch)

    kept, states = [], []
    trainer = fit(Logging(), make_batches(2))
    assert kept == [(1, 1), (3, 2)]
    assert internals.callback_metrics(trainer)["value_step"] == trainer.callback_metrics["value_epoch"] == 1


def test_anomaly_detection_and_toggling():
    assert internals.detects_anomalies(make_trainer(detect_anomaly=True))
    model = Manual()
    model.toggle_optimizer(fit(model, make_batches(1)).optimizers[0])
    internals.untoggle(model)
    assert model.critic.weight.requires_grad
    internals.set_current_hook(model, "training_step")
    assert internals.current_hook(model) == "training_step"
    assert internals.callbacks(make_trainer(history := History())) == [history]


def test_writing_a_summary():
    logger = TensorBoardLogger("logs", prefix="a")
    add_summary(
        logger.experiment, Summary(value=[{"tag": internals.logger_prefix(logger) + "b", "simple_value": 2}]), 5
    )
    logger.finalize("success")
    assert read_scalars(logger.log_dir) == {"a-b": {5: 2}}


def test_weight_averages():
    swa = StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=1, device=None)
    assert internals.averaging_callbacks(fit(Model(), make_batches(1), swa, max_epochs=2)) == [swa]
    assert {"net.0.weight", "n_averaged"} <= set(internals.averaged_tensors(swa))


def test_an_empty_average_is_seeded_with_the_present_weights():
    swa, model = StochasticWeightAveraging(swa_lrs=0.01, swa_epoch_start=1, device=None), Model()
    fit(model, make_batches(1), swa, max_epochs=2)
    swa.n_averaged.zero_()
    nn.init.ones_(model.net[0].weight)
    internals.seed_empty_average(swa, model)
    assert internals.averaged_tensors(swa)["net.0.weight"].eq(1).all()


@pytest.mark.skipif(not hasattr(pl.callbacks, "EMAWeightAveraging"), reason="this Lightning has no EMA callback")
def test_an_ema_passes_over_a_step_that_is_marked():
    ema = pl.callbacks.EMAWeightAveraging()
    mark = LambdaCallback(
        on_train_batch_end=lambda trainer, *args: args[-1] == 1 and internals.mark_averaged(trainer, 2)
    )
    fit(Model(), make_batches(3), mark, ema)
    assert internals.averaged_tensors(ema)["n_averaged"] == 2


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
@pytest.mark.parametrize("kind", [Model, Manual])
def test_clipping_is_called_between_the_last_hook_and_the_update(kind, precision):
    class Noting(kind):
        def on_before_optimizer_step(self, optimizer):
            calls.append("hook")
            optimizer.register_step_post_hook(lambda *args: calls.append("update"))

    calls, trainer = [], make_trainer(precision=precision)
    with Patch(trainer.precision_plugin, internals.CLIP_GRADIENTS, lambda *args, **kwargs: calls.append("clip")):
        trainer.fit(Noting(), loader(make_batches(1)))
    assert calls[:3] == ["hook", "clip", "update"]


def test_what_model_checkpoint_does_after_a_save():
    saver, calls = ModelCheckpoint("saved", every_n_train_steps=1, save_last="link"), set()
    remove, link = (
        Patch(saver, name, lambda original, *args: calls.add(original.__name__)) for name in internals.AFTER_SAVING
    )
    with remove, link:
        fit(Model(), make_batches(2), saver)
    assert calls == set(internals.AFTER_SAVING)
    assert getattr(saver, internals.LAST_SAVED) == saver.best_model_path
    assert sorted(path.name for path in Path("saved").iterdir()) == ["epoch=0-step=1.ckpt", "epoch=0-step=2.ckpt"]


def test_the_names_of_a_logged_value():
    class Logging(Model):
        def training_step(self, batch, batch_idx):
            self.log("both", 1.0, on_step=True, on_epoch=True)
            (result,) = internals.logged_results(self.trainer).values()
            names.extend(internals.result_names(result))

    names = []
    assert set(fit(Logging(), make_batches(1)).callback_metrics) == set(names) == {"both", "both_step", "both_epoch"}


def test_every_name_is_pinned_here():
    source = Path(__file__).read_text()
    defined = re.findall(r"^(?:def )?([a-zA-Z]\w+)(?:\(| = )", inspect.getsource(internals), re.MULTILINE)
    assert [name for name in defined if f"internals.{name}" not in source] == []


def test_empty_result_and_later_attributes():
    class Logs(Model):
        def __init__(self, size=1):
            super().__init__()
            self.save_hyperparameters()

        def validation_step(self, batch, batch_idx):
            self.log("score", float(batch_idx), batch_size=1)
            if not batch_idx:
                internals.empty_result(*internals.logged_results(self.trainer, validating=True).values())

    (trainer := make_trainer()).fit(model := Logs(), loader(make_batches(1)), loader(make_batches(3)))
    assert trainer.callback_metrics["score"] == 1.5
    assert set(internals.LATER_ATTRIBUTES) <= vars(model).keys()


def test_the_count_of_samples_in_a_mean():
    class Logging(Model):
        def on_train_epoch_end(self):
            self.log("mean", 1.0)
            internals.count_samples_in_floats(results := internals.logged_results(self.trainer))
            dtypes.extend(internals.result_state(each)[1].dtype for each in results.values())

    dtypes = []
    fit(Logging(), make_batches(1))
    assert dtypes == [torch.float32]


def test_the_position():
    def look(trainer, *args):
        loop = trainer.fit_loop
        expected = (loop.total_batch_idx, loop.batch_idx, trainer.current_epoch, trainer.global_step)
        matches.append(internals.position_reader(trainer)() == expected)

    matches = []
    fit(Model(), make_batches(3), LambdaCallback(on_train_batch_start=look), max_epochs=2, accumulate_grad_batches=2)
    assert matches == [True] * 6
