"""A sweep over the learning rate."""

import lightning.pytorch as pl
import optuna
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from ecosystem.common import QUIET
from lightning_nanguard import NanGuardCallback, TrainingHaltedError


class Line(pl.LightningModule):
    def __init__(self, rate):
        super().__init__()
        self.rate, self.layer = rate, torch.nn.Linear(4, 1)

    def training_step(self, x, batch_idx):
        self.log("loss", loss := F.mse_loss(self.layer(x), x[:, :1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def objective(trial):
    pl.seed_everything(0)
    trainer = pl.Trainer(callbacks=[NanGuardCallback()], max_epochs=1, **QUIET)
    trainer.fit(Line(trial.suggest_float("rate", 0, 1e4)), DataLoader(torch.randn(6400, 4), batch_size=16))
    if trainer.callback_metrics.get("nanguard/min_lr_factor", 1) < 1:
        raise optuna.TrialPruned
    return trainer.callback_metrics["loss"].item()


def test_a_halt_fails_its_trial_and_a_cut_rate_gets_no_credit():
    study = optuna.create_study()
    for rate in (1e4, 1.5, 0.01):
        study.enqueue_trial({"rate": rate})
    study.optimize(objective, n_trials=3, catch=TrainingHaltedError)
    assert [trial.state.name for trial in study.trials] == ["FAIL", "PRUNED", "COMPLETE"]
