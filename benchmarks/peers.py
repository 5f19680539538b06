"""What people use in place of the guard."""

import lightning.pytorch as pl


class IsfiniteLoop(pl.Callback):
    """The usual hand-written check: drop the gradients if any is not finite."""

    def __init__(self):
        self.skipped = 0

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not all(weight.grad.isfinite().all() for weight in module.parameters() if weight.grad is not None):
            self.skipped += 1
            optimizer.zero_grad(set_to_none=True)


class HuggingFaceDebug(pl.Callback):
    def on_train_start(self, trainer, module):
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(module)


def arc():
    from arc.api.integrations import LightningCallback

    return LightningCallback()
