"""Replays a saved step on a LightningModule that no Trainer is running."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import lightning.pytorch as pl

from lightning_nanguard.adapters.lightning import internals, namespaces
from lightning_nanguard.adapters.lightning.loop import LightningState
from lightning_nanguard.adapters.lightning.runner import LightningStepRunner
from lightning_nanguard.runtime.patching import restored
from lightning_nanguard.runtime.runner import StepRunner


class IdleRunner(LightningStepRunner):
    """Runs the step on the module's own device, in the precision that it is told."""

    def __init__(self, stack: ExitStack, module: Any) -> None:
        trainer = stack.enter_context(_idle_trainer(module))
        super().__init__(trainer, LightningState(trainer))
        self.state.device = module.device

    forward_context = StepRunner.forward_context


@contextmanager
def _idle_trainer(module: pl.LightningModule) -> Iterator[pl.Trainer]:
    """A Trainer that never runs, from which the step can read its epoch, its step and its optimizers."""
    namespace: Any = pl if isinstance(module, pl.LightningModule) else namespaces.legacy
    with ExitStack() as stack:
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(max(logging.INFO, logging.root.manager.disable))
        trainer = namespace.Trainer(accelerator="cpu", devices=1, barebones=True)
    previous = internals.attached_trainer(module)
    module.trainer = trainer
    try:
        trainer.strategy.connect(module)
        trainer.training = True
        # Only manual optimization needs them, and `configure_optimizers` may ask for data that is not here.
        with suppress(Exception), restored(module):
            trainer.strategy.setup_optimizers(trainer)
        yield trainer
    finally:
        module.trainer = previous
