"""10% of the documents are all padding, and the loss is a mean per document. The fix drops them."""

import torch
import torch.nn.functional as F

from benchmarks import kit


def loss(model, x, y, mask):
    losses = F.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="none").view_as(y)
    return ((losses * mask).sum(1) / mask.sum(1)).mean()


def build(fixed):
    x, y = kit.text()
    mask, empty = torch.ones(x.shape), kit.some(x, 0.1)
    x[empty], y[empty], mask[empty] = 0, 0, 0
    if fixed:
        x, y, mask = x[~empty], y[~empty], mask[~empty]
    model = kit.Model(kit.Transformer(), loss, torch.optim.AdamW, kit.cosine(400, 20), lr=1e-2)
    return kit.Run(model, kit.loader(x, y, mask, batch_size=16), {"max_steps": 400}, kit.text_loss)
