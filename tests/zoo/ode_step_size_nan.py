"""A neural ODE is trained on a summed loss with SGD and momentum. The first updates blow the field up, the adaptive solver
gets a NaN error estimate, and its check on the step size raises. The cure is Adam."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "healthy": False,
    "phase": "divergence",
    "module": None,
    "ops": [],
    "first_bad_batch": None,
    "rows": None,
    "persistent": True,
    "raises": "AssertionError",
    "samples": [],
}


def integrate(field, y):
    t, dt = 0.0, 0.25
    while t < 1:
        assert t + dt > t, f"the step size has collapsed to {dt}"
        first = field(y)
        second = field(y + dt * first)
        guess = y + dt * (first + second) / 2
        error = (dt * (second - first) / (0.05 + 0.05 * guess.abs())).detach().square().mean().sqrt()
        if error <= 1:
            t, y = t + dt, guess
        dt = min(dt * float((0.9 / error.sqrt()).clamp(0.2, 3)), 1 - t + 1e-6)
    return y


class Model(pl.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.fixed, self.field = fixed, nn.Sequential(nn.Linear(2, 16), nn.ELU(), nn.Linear(16, 2))

    def training_step(self, batch, batch_idx):
        start, end = batch
        return (integrate(self.field, start) - end).square().sum()

    def configure_optimizers(self):
        if self.fixed:
            return torch.optim.Adam(self.parameters(), lr=1e-2)
        return torch.optim.SGD(self.parameters(), lr=1e-2, momentum=0.9)  # culprit


def build(fixed=False):
    torch.manual_seed(0)
    start = torch.randn(2560, 2)
    end = start @ torch.tensor([[0.3, 0.9], [-0.9, 0.3]])
    return Model(fixed), DataLoader(TensorDataset(start, end), batch_size=32), {"max_steps": 80}
