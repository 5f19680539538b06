"""A ConvNet keeps SGD's rate of 0.1 after a switch to Adam. It is dead within steps. The fix is 0.005."""

import torch
from torch import nn

from benchmarks import kit


def build(fixed):
    net = nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)), nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), kit.mlp(288, 64, 64, 10)
    )
    model = kit.Model(net, kit.cross_entropy, torch.optim.Adam, lr=5e-3 if fixed else 0.1)
    return kit.Run(model, kit.loader(*kit.digits()), {"max_steps": 600}, kit.error_rate)
