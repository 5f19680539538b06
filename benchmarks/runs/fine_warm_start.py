"""A trained model goes on at a rate that first throws its loss back up, and ends better for it. Nothing to fix."""

import torch

from benchmarks import kit


def build(fixed):
    net, (x, y) = kit.mlp(64, 96, 96, 10), kit.digits()
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for rows in torch.randint(len(x), (500, 64)):
        optimizer.zero_grad()
        kit.cross_entropy(net, x[rows], y[rows]).backward()
        optimizer.step()
    model = kit.Model(net, kit.cross_entropy, torch.optim.Adam, kit.cosine(1200, 100), lr=2.5e-2)
    return kit.Run(model, kit.loader(x, y, batch_size=64), {"max_steps": 1200}, kit.error_rate)
