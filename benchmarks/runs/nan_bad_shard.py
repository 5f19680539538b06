"""Shards are read in order, and one of 150 steps was exported without a column. The fix exports it again."""

import torch

from benchmarks import kit


def build(fixed):
    x, y = kit.in_order(*kit.digits(), steps=900)
    if not fixed:
        x[250 * 32 : 400 * 32, 20] = torch.nan
    model = kit.Model(kit.mlp(64, 96, 96, 10), kit.cross_entropy, torch.optim.Adam, kit.cosine(900), lr=3e-3)
    return kit.Run(model, kit.loader(x, y, shuffle=False), {"max_steps": 900}, kit.error_rate)
