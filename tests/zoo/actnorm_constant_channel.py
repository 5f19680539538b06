"""The ActNorm of a flow sets its own weights from the first batch that it sees. One channel is constant, so the log of its
spread is -Inf and goes into a trained weight. The cure is a little noise on the inputs."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "healthy": False,
    "phase": "forward",
    "module": "norm",
    "ops": ["log"],
    "first_bad_batch": 0,
    "rows": None,
    "persistent": True,
    "samples": [],
}


class ActNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.centre, self.log_spread = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))
        self.ready = False

    def forward(self, x):
        if not self.ready:
            with torch.no_grad():
                self.centre.copy_(x.mean(0))
                self.log_spread.copy_(x.std(0).log())  # culprit
            self.ready = True
        return (x - self.centre) * (-self.log_spread).exp(), -self.log_spread.sum()


class Model(pl.LightningModule):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.norm, self.coupling = noise, ActNorm(4), nn.Linear(2, 4)

    def training_step(self, batch, batch_idx):
        (x,) = batch
        z, volume = self.norm(x + self.noise * torch.randn_like(x))
        shift, stretch = self.coupling(z[:, :2]).chunk(2, 1)
        z = torch.cat([z[:, :2], (z[:, 2:] - shift) * stretch.tanh().exp()], 1)
        return (0.5 * z.square().sum(1) - volume - stretch.tanh().sum(1)).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build(fixed=False):
    torch.manual_seed(0)
    x = torch.randn(1920, 4)
    x[:, 2], x[:, 3] = x[:, 0] + 0.3 * x[:, 2], 1.0
    return Model(0.05 if fixed else 0.0), DataLoader(TensorDataset(x), batch_size=32), {"max_steps": 60}
