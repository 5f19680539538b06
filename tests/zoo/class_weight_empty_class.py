"""Class-balancing weights are worked out in NumPy from counts, one of which is 0. The weight vector enters torch already
holding NaN, so every loss is NaN. The cure is to give an absent class the weight 0."""

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "healthy": False,
    "phase": "forward",
    "module": "criterion",
    "ops": ["tensor", "lift", "copy"],
    "first_bad_batch": 0,
    "rows": None,
    "persistent": True,
}


class Balanced(nn.Module):
    def __init__(self, counts, fixed):
        super().__init__()
        self.counts, self.fixed = counts, fixed

    def forward(self, logits, label):
        weights = 0.001 / (1 - 0.999**self.counts)  # root cause
        if self.fixed:
            weights[self.counts == 0] = 0
        weights = torch.tensor(weights / weights.sum() * len(weights), dtype=torch.float32)  # culprit
        onehot = F.one_hot(label, len(weights)).float()
        per_sample = (onehot * weights).sum(1, keepdim=True)
        return (per_sample * F.binary_cross_entropy_with_logits(logits, onehot, reduction="none")).mean()


class Model(pl.LightningModule):
    def __init__(self, counts, fixed):
        super().__init__()
        self.net, self.criterion = nn.Linear(6, 5), Balanced(counts, fixed)

    def training_step(self, batch, batch_idx):
        x, label = batch
        return self.criterion(self.net(x), label)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def build(fixed=False):
    torch.manual_seed(0)
    x = torch.randn(320, 6)
    label = x[:, :4].argmax(1)
    counts = np.bincount(label.numpy(), minlength=5)
    return Model(counts, fixed), DataLoader(TensorDataset(x, label), batch_size=8), {"max_steps": 40}
