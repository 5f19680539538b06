"""A denoiser with one noise level per batch and an SNR weight: loss and gradients span decades from step to step.

Nothing to fix.
"""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import kit


def denoise(model, noisy, sigma):
    out = model(torch.cat([noisy / (1 + sigma**2).sqrt(), (sigma.log() / 4).expand(len(noisy), 1)], 1))
    return noisy / (1 + sigma**2) + out * sigma / (1 + sigma**2).sqrt()


def loss(model, x):
    sigma = (torch.randn(()) * 1.2 - 0.5).exp()
    return F.mse_loss(denoise(model, x + sigma * torch.randn_like(x), sigma), x) * (1 + sigma**-2) * (1 + 1 / sigma)


def held_out(model):
    x = kit.digits(held_out=True)[0] * 3 - 1
    return (
        sum(
            F.mse_loss(denoise(model, x + s * torch.randn_like(x), s), x) * (1 + s**-2)
            for s in torch.tensor([0.3, 0.6, 1.2])
        )
        / 3
    )


def build(fixed):
    model = kit.Model(
        kit.mlp(65, 128, 128, 64, activation=nn.SiLU), loss, torch.optim.Adam, kit.cosine(900, 30), lr=5e-3
    )
    return kit.Run(model, kit.loader(kit.digits()[0] * 3 - 1), {"max_steps": 900}, held_out)
