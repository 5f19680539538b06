"""One row holds 99999999 for "unknown". Unclipped, its gradient swamps Adam's moments. The fix drops the row."""

import torch

from benchmarks import kit


def build(fixed):
    x, y = kit.digits()
    x[0] = 99999999
    if fixed:
        x, y = x[1:], y[1:]
    model = kit.Model(kit.mlp(64, 96, 96, 10), kit.cross_entropy, torch.optim.Adam, kit.cosine(600), lr=2e-3)
    return kit.Run(model, kit.loader(x, y, batch_size=128), {"max_steps": 600}, kit.error_rate)
