"""2% of the rows lack one label, which was read as NaN. The fix drops them."""

import torch

from benchmarks import kit


def build(fixed):
    x, y = kit.halves()
    missing = kit.some(x, 0.02)
    y[missing, 7] = torch.nan
    if fixed:
        x, y = x[~missing], y[~missing]
    model = kit.Model(kit.mlp(32, 96, 96, 32), kit.mse, torch.optim.Adam, kit.cosine(600), lr=3e-3)
    return kit.Run(model, kit.loader(x, y, batch_size=64), {"max_steps": 600}, kit.rmse)
