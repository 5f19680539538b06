"""A poly schedule, (1 - t/T)^0.9, runs past its T and gives a NaN rate. The fix counts the steps right."""

import numpy as np
import torch
from torch import nn

from benchmarks import kit


def build(fixed):
    total = 700 if fixed else 560
    net = nn.Sequential(nn.Linear(64, 96), nn.BatchNorm1d(96), nn.ReLU(), kit.mlp(96, 96, 10))

    def schedule(step):
        return float(np.power(1 - step / total, 0.9))

    model = kit.Model(net, kit.cross_entropy, torch.optim.SGD, schedule, lr=0.05, momentum=0.9)
    return kit.Run(model, kit.loader(*kit.digits()), {"max_steps": 700}, kit.error_rate)
