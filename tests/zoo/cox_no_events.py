"""A Cox partial likelihood is averaged over the events of the batch. Events are rare, so some shuffled batches have none and
give 0/0. No patient is to blame. The cure is a small number in the divisor."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "healthy": False,
    "phase": "forward",
    "module": "cox",
    "ops": ["div"],
    "first_bad_batch": 1,
    "rows": [],
    "persistent": False,
    "samples": [],
}


class Cox(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, risk, time, event):
        order = time.argsort(descending=True)
        risk, event = risk[order], event[order]
        share = risk - risk.logcumsumexp(0)
        return -(share * event).sum() / (event.sum() + self.eps)  # culprit


class Model(pl.LightningModule):
    def __init__(self, eps):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))
        self.cox = Cox(eps)

    def training_step(self, batch, batch_idx):
        x, time, event = batch
        return self.cox(self.net(x).squeeze(1), time, event)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def build(fixed=False):
    torch.manual_seed(0)
    x = torch.randn(960, 6)
    death = torch.empty(960).exponential_() / (1.5 * x[:, 0] - x[:, 1]).exp()
    follow_up = 0.08 * torch.rand(960)
    data = TensorDataset(x, torch.minimum(death, follow_up), (death < follow_up).float())
    loader = DataLoader(data, batch_size=16, shuffle=True, generator=torch.Generator().manual_seed(0))
    return Model(1e-7 if fixed else 0.0), loader, {"max_epochs": 3}
