"""A GAN, whose losses swing and say nothing of its samples. There is nothing to fix."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import kit


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(kit.mlp(16, 96, 64), nn.Sigmoid())
        self.critic = kit.mlp(64, 96, 1, activation=nn.LeakyReLU)

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn(len(batch[0]), 16))
        loss = F.softplus(-self.critic(fake)).mean()
        self.update(for_generator, loss)
        self.update(for_critic, (F.softplus(self.critic(fake.detach())) + F.softplus(-self.critic(batch[0]))).mean())
        return loss.detach()

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 6e-3, (0.5, 0.99)) for net in (self.generator, self.critic)]


def distance(model):
    """The sliced Wasserstein distance between samples and held-out scans."""
    real, directions = kit.digits(held_out=True)[0], F.normalize(torch.randn(64, 64), dim=0)
    fake = model.generator(torch.randn(len(real), 16))
    return ((real @ directions).sort(0).values - (fake @ directions).sort(0).values).abs().mean()


def build(fixed):
    return kit.Run(GAN(), kit.loader(kit.digits()[0]), {"max_steps": 1400}, distance)
