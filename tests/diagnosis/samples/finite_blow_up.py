"""A small net learns well until one sample with a huge gradient throws it off.

The loss jumps by orders of magnitude, the ReLUs die, and it settles at the level of a constant guess, finite
throughout. Gradient clipping cures it.
"""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "healthy": False,
    "phase": "outlier",
    "module": None,
    "ops": [],
    "first_bad_batch": 200,
    "rows": [5],
    "persistent": None,
    "guard": {"rollback_on_spike": True},
    "samples": [3205],
}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def build(fixed=False):
    torch.manual_seed(0)
    x = torch.randn(400 * 16, 6)
    y = x[:, :4].argmax(1)
    x[200 * 16 + 5] *= -1e5  # culprit
    loader = DataLoader(TensorDataset(x, y), batch_size=16)
    return Model(), loader, {"max_steps": 400, "gradient_clip_val": 1.0 if fixed else None}
