"""A hand-written cross-entropy takes log(0) in fp16 once the model is sure, and the loss scale sinks to nothing.

The fix is `log_softmax`.
"""

import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision

from benchmarks import kit


def build(fixed):
    def loss(model, x, y):
        logits = model(x)
        log_p = logits.log_softmax(1) if fixed else logits.softmax(1).log()
        return -(F.one_hot(y, 10) * log_p).sum(1).mean()

    model = kit.Model(kit.mlp(64, 64, 10), loss, torch.optim.Adam, kit.cosine(800), lr=1e-2)
    fp16 = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    return kit.Run(model, kit.loader(*kit.digits()), {"max_steps": 800, "plugins": [fp16]}, kit.error_rate)
