"""torchao compiles its optimizer's step, which takes a C++ compiler."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchao.optim import Adam8bit

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, is_finite, show
from lightning_nanguard import NanGuardCallback


class Counts(pl.LightningModule):
    """A Poisson regression. Only the first layer is large enough for its optimizer state to be quantized."""

    def __init__(self, rates=None):
        super().__init__()
        self.rates = rates or {}
        self.net = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 1, bias=False))

    def training_step(self, batch, batch_idx):
        return F.poisson_nll_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = Adam8bit(self.parameters(), 1e-3)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: self.rates.get(step, 1))
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(*callbacks, rates=None):
    pl.seed_everything(0)
    x = torch.randn(800, 64)
    loader = DataLoader(TensorDataset(x, torch.poisson((x[:, :1] / 2).exp())), batch_size=16)
    model, trainer = Counts(rates), pl.Trainer(callbacks=list(callbacks), max_epochs=3, **QUIET)
    trainer.fit(model, loader)
    assert type(trainer.optimizers[0].state[model.net[0].weight]["exp_avg"]).__name__ == "OptimState8bit"
    return model, trainer.checkpoint_callback.best_model_path


def load(path):
    """Under Lightning's own `map_location`, torch cannot rebuild torchao's tensors."""
    return Counts.load_from_checkpoint(path, map_location="cpu")


def test_healthy(guard_warnings):
    model, path = train(guard := NanGuardCallback())
    assert_same_weights(model, train()[0])
    assert_healthy(guard, 150, guard_warnings)
    assert_same_weights(load(path), model)


def test_a_learning_rate_that_jumps():
    rates = {130: 1e4}
    assert not is_finite(train(rates=rates)[0])
    model, path = train(guard := NanGuardCallback(), rates=rates)
    show(guard)
    assert guard.stats.rollbacks == 1
    assert (guard.incidents[0].cause.phase, "`exp`" in guard.incidents[0].cause.evidence) == ("divergence", True)
    assert_same_weights(load(path), model)
    assert model.net(torch.randn(100, 64)).abs().max() < 5
