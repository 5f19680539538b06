"""SGD at 30 times the right learning rate diverges from the first step."""

import torch

from benchmarks import kit


def build(fixed):
    lr = 0.3 if fixed else 9.0
    model = kit.Model(kit.mlp(32, 96, 96, 32), kit.mse, torch.optim.SGD, kit.cosine(800), lr=lr, momentum=0.9)
    return kit.Run(model, kit.loader(*kit.halves()), {"max_steps": 800}, kit.rmse)
