"""Textbook REINFORCE on CartPole, played inside training_step. Returns grow as it learns, and the surrogate loss
with them. Nothing to fix.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import kit


def play(model, games, horizon=100):
    a, b, c, d = (p.detach().numpy() for p in model.net.parameters())
    state, noise = (torch.rand(games, 4).numpy() - 0.5) / 10, torch.rand(horizon, games).numpy()
    alive, log = np.ones(games, bool), []
    for u in noise:
        push = u < 1 / (1 + np.exp(-(np.tanh(state @ a.T + b) @ c.T + d)[:, 0]))
        log.append((state, push, alive))
        _, v, angle, spin = state.T
        sin, cos = np.sin(angle), np.cos(angle)
        force = (20 * push - 10 + 0.05 * spin**2 * sin) / 1.1
        torque = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        state = (
            state + 0.02 * alive[:, None] * np.stack([v, force - 0.05 * torque * cos / 1.1, spin, torque], 1)
        ).astype("f")
        alive = alive & (abs(state[:, 0]) < 2.4) & (abs(state[:, 2]) < 0.21)
        if not alive.any():
            break
    return [torch.tensor(np.stack(part)).float() for part in zip(*log, strict=False)]


def loss(model, _):
    states, pushes, alive = play(model, 16)
    returns = alive.flip(0).cumsum(0).flip(0)
    surprise = F.binary_cross_entropy_with_logits(model(states)[..., 0], pushes, reduction="none")
    return (surprise * returns * alive).sum() / alive.sum()


def build(fixed):
    model = kit.Model(kit.mlp(4, 32, 1, activation=nn.Tanh), loss, torch.optim.Adam, lr=2e-3)
    return kit.Run(
        model, kit.loader(torch.zeros(400), batch_size=1), {"max_steps": 400}, lambda m: -play(m, 300)[2].sum(0).mean()
    )
