"""SGD at a rate of 10 blows up in its first steps, and LayerNorm and Tanh keep that finite. The fix is 0.1."""

import torch
from torch import nn

from benchmarks import kit


def build(fixed):
    net = nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Tanh(), nn.Linear(96, 10))
    model = kit.Model(net, kit.cross_entropy, torch.optim.SGD, lr=0.1 if fixed else 10, momentum=0.9)
    return kit.Run(model, kit.loader(*kit.digits()), {"max_steps": 800}, kit.error_rate)
