"""A late shard of ten steps was left in raw units, 255 times too large, and kills the ReLUs. The fix scales it."""

import torch

from benchmarks import kit


def build(fixed):
    x, y = kit.in_order(*kit.digits(), steps=900)
    x[650 * 32 : 660 * 32] *= 1 if fixed else 255
    net = kit.mlp(64, 96, 96, 10)
    model = kit.Model(net, kit.cross_entropy, torch.optim.SGD, kit.cosine(900), lr=0.1, momentum=0.9)
    return kit.Run(model, kit.loader(x, y, shuffle=False), {"max_steps": 900}, kit.error_rate)
