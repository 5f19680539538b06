"""The zoo's cases get the same causes in a plain loop as under Lightning's Trainer."""

import contextlib
import inspect
import itertools
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanguard import NanGuard, NanGuardCallback, TrainingHaltedError
from tests.diagnosis.test_zoo import NAMES, load, train


def in_a_plain_loop(case):
    model, loader, arguments = case.build()
    scaler = next((plugin.scaler for plugin in arguments.get("plugins", ())), None)
    dtype = torch.float16 if arguments.get("precision") == "16-true" else None
    parts = model.to(dtype).configure_optimizers()
    optimizer, scheduler = (
        (parts["optimizer"], parts["lr_scheduler"]["scheduler"]) if type(parts) is dict else (parts, None)
    )
    model.log, clipping = lambda *args, **kwargs: None, arguments.get("gradient_clip_val")

    def closure():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
            loss = guard.loss(lambda batch: model.training_step(batch, 0), batch)
        (scaler.scale(loss) if scaler else loss).backward()
        return loss

    guard = NanGuard(
        model, optimizer, scaler=scaler, scheduler=scheduler, max_norm=clipping, **case.TRUTH.get("guard", {})
    )
    with contextlib.suppress(TrainingHaltedError), guard:
        epochs = (guard.follow(loader) for _ in range(arguments.get("max_epochs", 1000)))
        for batch in itertools.islice(itertools.chain.from_iterable(epochs), arguments.get("max_steps")):
            batch = [field.to(dtype) if field.is_floating_point() else field for field in batch] if dtype else batch
            if isinstance(optimizer, torch.optim.LBFGS):
                guard.step(lambda: optimizer.step(closure))
            else:
                closure()
                guard.step(partial(optimizer.step, lambda: None) if "muon" in case.__name__ else None)
            if guard.incidents:
                break
    return guard


def has_a_fault_in_automatic_training(name):
    truth = load(name).TRUTH
    is_manual = "automatic_optimization" in inspect.getsource(load(name))
    return not (is_manual or truth["healthy"]) and truth.get("stage", "train") == "train"


@pytest.mark.parametrize("name", list(filter(has_a_fault_in_automatic_training, NAMES)))
def test_the_first_incident_is_the_same(name):
    def first(guard):
        return [(each.cause, each.total_batch_idx, each.samples) for each in guard.incidents[:1]]

    def stop(trainer, *args):
        trainer.should_stop = bool(callback.incidents)

    callback = NanGuardCallback(**load(name).TRUTH.get("guard", {}))
    train(load(name), callback, LambdaCallback(on_train_batch_end=stop))
    assert first(in_a_plain_loop(load(name))) == first(callback)
