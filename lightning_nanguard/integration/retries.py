"""Takes a skipped step again, with good samples in place of the guilty ones."""

from collections import OrderedDict
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer

from lightning_nanguard.guard import Guard
from lightning_nanguard.integration import data_internals, internals, patches
from lightning_nanguard.integration.loaders import LoaderTracker
from lightning_nanguard.integration.patches import Wrapper
from lightning_nanguard.runtime.micro_batches import MicroBatch


class Retries:
    """A retry goes the way of any step, through DDP, the scaler, clipping and the hooks around backward."""

    def __init__(self, trainer: Trainer, guard: Guard, loaders: LoaderTracker, until_next_batch: ExitStack) -> None:
        self._trainer, self._guard, self._loaders, self._until_next_batch = trainer, guard, loaders, until_next_batch

    def run_batch(self, original: Wrapper, *arguments: Any) -> Any:
        """Wraps Lightning's run of one batch: `training_step`, backward and, if it is due, the optimizer."""
        output, guard = original(*arguments), self._guard
        while micro_batches := guard.bad_data.begin_retry():
            *earlier, last = micro_batches
            self._forget_skip(last)
            for micro_batch in earlier:
                with data_internals.at_earlier_batch(self._trainer, micro_batch):
                    self._run(original, micro_batch)
            output = self._run(original, last, ends_batch=True)
        return output

    def _forget_skip(self, last: MicroBatch) -> None:
        self._guard.before_step.restore()  # A manual step may have gone on after its skip.
        self._until_next_batch.close()  # It holds the schedulers.
        data_internals.take_back_steps(self._trainer, last.position.global_step)
        for callback in internals.averaging_callbacks(self._trainer):
            internals.mark_averaged(callback, self._trainer.global_step)

    def _run(self, original: Wrapper, micro_batch: MicroBatch, ends_batch: bool = False) -> Any:
        trainer, batch = self._trainer, micro_batch.batch
        if ends_batch:
            patches.end_with_batch(self._until_next_batch, trainer, "on_train_batch_end", batch)
        self._loaders.hand_out_again(micro_batch.source)
        data_internals.set_logged_batch(trainer, batch)
        self._guard.bad_data.rewind_rngs(micro_batch)
        arguments = OrderedDict(enumerate((batch, *micro_batch.arguments)))
        if trainer.lightning_module.automatic_optimization:
            return original(trainer.optimizers[0], micro_batch.position.batch_idx, arguments)
        return original(arguments)
