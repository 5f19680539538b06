"""Bad samples in the validation of a fit."""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Subset
from torchmetrics import CosineSimilarity, MeanSquaredError, SpearmanCorrCoef

from lightning_nanguard import NanGuardCallback
from tests.helpers import make_trainer, one_line, read_scalars, sgd
from tests.samples import Reader, Table, named


class Logs(Reader):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", loss := self.loss(batch), batch_size=len(batch["x"]))
        return loss


class Raises(Logs):
    def loss(self, batch):
        torch.distributions.Normal(loss := super().loss(batch), 1, validate_args=True)
        return loss


class Measures(Reader):
    def __init__(self):
        super().__init__()
        self.error = MeanSquaredError()

    def validation_step(self, batch, batch_idx):
        self.error.update(self.gate(self.net(batch["x"]), batch["gate"]), batch["y"])

    def on_validation_epoch_end(self):
        self.log("val_loss", self.error.compute())
        self.error.reset()


class Lists(Measures):
    def __init__(self):
        super().__init__()
        self.error = SpearmanCorrCoef()


def score(model, data, *callbacks, batch_size=8, **options):
    trainer = make_trainer(*callbacks, **{"max_epochs": 2, "num_sanity_val_steps": 2} | options)
    trainer.fit(model, DataLoader(Table(16), 8), DataLoader(data, batch_size))
    return trainer.callback_metrics["val_loss"].item()


def but(*indices):
    return Subset(Table(32), [index for index in range(32) if index not in indices])


@pytest.mark.parametrize("kind", [Logs, Raises, Measures, Lists])
@pytest.mark.parametrize("fault", ["input", "forward"])
def test_the_score_is_that_of_the_other_batches(kind, fault):
    guard, data = NanGuardCallback(), Table(32, {0: fault, 21: fault})
    if fault == "forward":
        data.gate[[0, 21], 0] = -1
    assert score(kind(), data, guard) == pytest.approx(score(kind(), but(*range(8), *range(16, 24))))
    assert (named(guard), guard.stats.left_out_samples) == ([0, 21], 32)


def test_the_step_gets_every_row_and_its_outputs_stay_as_they_are():
    class Keeps(Logs):
        def validation_step(self, batch, batch_idx):
            self.kept.append(loss := super().validation_step(batch, batch_idx))
            return loss

    def run(*callbacks):
        (model := Keeps()).kept, given = [], []
        note = LambdaCallback(on_validation_batch_end=lambda *args: given.append((args[2], args[3]["x"])))
        score(model, Table(32, {21: "input"}), note, *callbacks)
        return model.kept, given

    torch.testing.assert_close(run(NanGuardCallback()), run(), rtol=0, atol=0, equal_nan=True)


def test_a_batch_that_the_model_gets_wrong_stays_in():
    class Overconfident(Reader):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", -(self.net(batch["x"]) * self.net(batch["y"].expand(-1, 4))).sigmoid().log().mean())

        def on_fit_start(self):
            self.net[-1].weight.data *= 100

    guard = NanGuardCallback()
    assert score(Overconfident(optimizer=partial(sgd, lr=0)), Table(32), guard, batch_size=1) == math.inf
    assert guard.stats.left_out_samples == 0
    assert "may pass with other weights" in one_line(guard.incidents[0])


def test_checkpoints_and_early_stopping_go_on_and_the_count_is_logged():
    saver, logger, guard = ModelCheckpoint(monitor="val_loss"), TensorBoardLogger("logs"), NanGuardCallback()
    score(Logs(), Table(32, {20: "input"}), guard, saver, EarlyStopping("val_loss"), max_epochs=4, logger=logger)
    assert torch.load(saver.best_model_path, weights_only=True)["global_step"] == 8
    assert list(read_scalars(logger.log_dir)["nanguard/left_out_samples"].values()) == [8, 16, 24, 32]
    assert "fails whatever the weights" in one_line(guard.incidents[0])


def test_without_a_replay_a_batch_that_holds_nan_is_left_out():
    guard = NanGuardCallback(diagnose=False)
    assert score(Logs(), Table(32, {21: "input"}), guard) == pytest.approx(score(Logs(), but(*range(16, 24))))


@pytest.mark.parametrize("kind", [Logs, Measures])
def test_if_over_half_fails_there_is_no_score(kind):
    assert math.isnan(score(kind(), Table(32, dict.fromkeys(range(17), "input")), NanGuardCallback()))


def test_an_exception_on_over_half_is_raised():
    with pytest.raises(ValueError, match="NanGuard: `batch"):
        score(Raises(), Table(32, dict.fromkeys(range(32), "input")), NanGuardCallback())


@pytest.mark.parametrize("keywords", [{"action": "warn"}, {"on_bad_samples": "skip_step"}], ids=str)
def test_keywords_that_leave_validation_as_it_is(keywords):
    assert math.isnan(score(Logs(), Table(32, {21: "input"}), NanGuardCallback(**keywords)))


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_score_outside_a_fit_is_never_changed(stage):
    Logs.test_step = Logs.validation_step
    (result,) = getattr(make_trainer(NanGuardCallback()), stage)(Logs(), DataLoader(Table(16, {3: "input"}), 8))
    assert math.isnan(result["val_loss"])


def test_labels_with_gaps_that_the_step_returns_cost_no_sample():
    class Returns(Logs):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            return batch["y"].masked_fill(batch["row_id"][:, None] == 3, math.nan)

    assert score(Returns(), Table(32), NanGuardCallback()) == score(Returns(), Table(32))


def test_a_metric_whose_state_is_a_list():
    class Similar(Reader):
        def __init__(self):
            super().__init__()
            self.metric = CosineSimilarity("mean")

        def validation_step(self, batch, batch_idx):
            self.metric.update(batch["x"], batch["x"])
            self.log("score", self.metric)

    trainer = make_trainer(NanGuardCallback())
    trainer.fit(Similar(), DataLoader(Table(8), 8), DataLoader(Table(32, {11: "input"}), 8))
    assert trainer.callback_metrics["score"] == pytest.approx(1)
