"""A ReLU RNN with no clipping meets a cliff and explodes. The fix clips at 1."""

import torch
from torch import nn

from benchmarks import kit


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = (
            nn.Embedding(96, 24),
            nn.RNN(24, 48, nonlinearity="relu", batch_first=True),
            nn.Linear(48, 96),
        )

    def forward(self, x):
        return self.head(self.rnn(self.embed(x))[0])


def build(fixed):
    model = kit.Model(Net(), kit.cross_entropy, torch.optim.SGD, kit.cosine(500), lr=1.2, momentum=0.9)
    trainer = {"max_steps": 500, "gradient_clip_val": 1.0 if fixed else None}
    return kit.Run(model, kit.loader(*kit.text(), batch_size=8), trainer, kit.text_loss)
