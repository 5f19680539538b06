"""What `trainer.callback_metrics` holds after a skip and after a rollback."""

import pytest
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_nanguard import NanGuardCallback
from tests.helpers import Model, Sabotage, fit, loader, make_batches


class Logging(Model):
    def training_step(self, batch, batch_idx):
        self.log("train", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))

    def val_dataloader(self):
        return loader(make_batches(1))


def published(trainer):
    return {name: value.item() for name, value in trainer.callback_metrics.items() if name.startswith("nanguard/")}


def test_callbacks_that_monitor_a_value_outlive_a_skipped_first_step():
    stop = EarlyStopping("train", check_finite=False, check_on_train_epoch_end=False, patience=9)
    saver = ModelCheckpoint(monitor="train", every_n_train_steps=1)
    trainer = fit(Logging(), make_batches(5, {0: "input"}), NanGuardCallback(), stop, saver, val_check_interval=1)
    assert trainer.global_step == 5
    assert saver.best_model_score.isfinite()


@pytest.mark.parametrize("bad", [0, 2])
def test_early_stopping_does_not_end_the_run_for_a_skipped_step(bad):
    stop = EarlyStopping("train", check_on_train_epoch_end=False, patience=9)
    trainer = fit(Logging(), make_batches(6, {bad: "input"}), NanGuardCallback(), stop, val_check_interval=3)
    assert trainer.global_step == 6


def test_a_run_without_a_rollback_has_only_its_own_metrics():
    assert not published(fit(Logging(), make_batches(4, {1: "input"}), NanGuardCallback()))


@pytest.mark.parametrize("kind", [Model, Logging])
def test_a_sweep_sees_the_rollbacks_and_the_cut(kind, caplog):
    trainer = fit(kind(), make_batches(8), NanGuardCallback(rollback_lr_factor=0.5), Sabotage([2, 5]), max_epochs=2)
    assert published(trainer) == {"nanguard/rollbacks": 2, "nanguard/lr_factor": 0.5, "nanguard/min_lr_factor": 0.5}
    assert "2 rollbacks, 5 rolled-back steps. The learning rate was cut to as little as 0.5" in caplog.messages[-1]


def test_a_cut_that_was_lifted_still_shows_also_after_a_resume():
    trainer = fit(
        Logging(), make_batches(12), NanGuardCallback(rollback_reset_steps=4, rollback_lr_factor=0.5), Sabotage([2, 5])
    )
    trainer.save_checkpoint("saved.ckpt")
    resumed = fit(Logging(), make_batches(12), NanGuardCallback(), ckpt_path="saved.ckpt", max_epochs=2)
    expected = {"nanguard/rollbacks": 2, "nanguard/lr_factor": 1, "nanguard/min_lr_factor": 0.5}
    assert published(trainer) == published(resumed) == expected


def test_the_last_line_tells_of_a_rollback_that_no_faulty_step_led_to(caplog):
    fit(Model(), make_batches(4), NanGuardCallback(), Sabotage([3]))
    assert "0 overflows, 1 rollback, 4 rolled-back steps." in caplog.messages[-1]
