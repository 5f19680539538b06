"""Cosine restarts throw the loss back up, and each cycle ends lower than the last. The reference has one cycle."""

import torch

from benchmarks import kit


def build(fixed):
    cycle = 900 if fixed else 300
    factor = kit.cosine(cycle)
    net = kit.mlp(64, 96, 96, 10)
    model = kit.Model(net, kit.cross_entropy, torch.optim.Adam, lambda step: factor(step % cycle), lr=2.5e-2)
    x, y = kit.digits()
    return kit.Run(model, kit.loader(x[:1800], y[:1800], batch_size=64), {"max_steps": 900}, kit.error_rate)
