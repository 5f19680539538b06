"""Pins the private names of Lightning that following and retrying a batch takes."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanguard.adapters.lightning import data_internals
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.runtime.micro_batches import MicroBatch
from tests.helpers import Manual, Model, fit, loader, make_batches, make_trainer


def test_the_loaders_of_the_running_loop():
    class Joins(Model):
        def training_step(self, batch, batch_idx):
            loaders, layout = data_internals.active_loaders(self.trainer)
            assert (loaders, data_internals.all_loaders(self.trainer)) == (both, [*both, *both])
            assert layout.flatten_up_to(batch)[1] is batch["b"]
            return self.loss(layout.unflatten([batch["b"], batch["a"]])["a"])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            assert data_internals.active_loaders(self.trainer) == (both, None)

    both, trainer = [loader(make_batches(1)), loader(make_batches(1))], make_trainer()
    trainer.fit(Joins(), dict(zip("ab", both, strict=True)), both)
    assert trainer.global_step == 1


def test_the_transfer_of_a_batch():
    class Hooked(Model):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return [tensor + dataloader_idx for tensor in batch]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [2 * tensor for tensor in batch]

    trainer = fit(Hooked(), make_batches(1), precision="64-true")
    (result,) = data_internals.transfer_batch(trainer, [torch.ones(())], 2)
    assert (result.item(), result.dtype) == (6, torch.float64)


@pytest.mark.parametrize("kind", [Model, Manual])
def test_taking_steps_back(kind):
    trainer = fit(kind(), make_batches(3))
    data_internals.take_back_steps(trainer, 1)
    assert trainer.global_step == 1


def test_going_back_to_an_earlier_batch():
    def look(trainer, *args):
        with data_internals.at_earlier_batch(trainer, MicroBatch(Position(0, 0, 0, 0))):
            seen.append((trainer.fit_loop.batch_idx, trainer.is_last_batch))
        seen.append((trainer.fit_loop.batch_idx, trainer.is_last_batch))

    seen = []
    fit(Model(), make_batches(2), LambdaCallback(on_train_batch_end=look))
    assert seen[2:] == [(0, False), (1, True)]


def test_the_batch_that_weighs_a_logged_value():
    class Logs(Model):
        def training_step(self, batch, batch_idx):
            data_internals.set_logged_batch(self.trainer, torch.zeros(1 + 2 * batch_idx))
            self.log("index", float(batch_idx), on_step=False, on_epoch=True)
            return self.loss(batch)

    assert fit(Logs(), make_batches(2)).callback_metrics["index"] == 0.75
