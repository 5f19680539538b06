"""A replay changes nothing, and one that fails costs nothing but the diagnosis."""

import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torchmetrics import MeanMetric

from lightning_nanguard import NanGuardCallback, is_replaying
from tests.helpers import (
    Model,
    adam,
    assert_identical,
    decaying,
    fit,
    make_batches,
    ours,
    read_scalars,
    training_state,
    without,
)


class Meter:
    def __init__(self):
        self.total, self.values = 0, []


class Stateful(Model):
    """Keeps state in every way that it can."""

    def __init__(self):
        super().__init__(adam, decaying, batch_norm=True, dropout=0.3)
        self.metric, self.meter = MeanMetric(), Meter()
        self.teacher = nn.Linear(4, 8).requires_grad_(False)
        self.calls, self.recent, self.by_name = 0, deque(maxlen=3), {"sizes": []}
        self.total, self.counts = torch.zeros(()), np.zeros(2)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        self.recent.append(batch_idx)
        self.by_name["sizes"].append(len(batch[0]))
        self.total += torch.rand(())
        self.counts[0] += 1
        self.meter.total += 1
        self.meter.values.append(batch_idx)
        self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)
        self.logger.log_metrics({"calls": self.calls}, self.calls)
        self.metric.update(batch[1])
        self.log("target", batch[1].mean(), on_epoch=True)
        loss = self.loss(batch)
        self.eval() if is_replaying() else self.train()
        return loss


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
def test_with_and_without_diagnosis_a_run_ends_alike(precision):
    def run(diagnose):
        model, guard = Stateful(), NanGuardCallback(diagnose=diagnose)
        logger = TensorBoardLogger("logs", default_hp_metric=False)
        made = make_batches(10, {1: "input", 4: "forward", 7: "forward" if precision == "16-mixed" else "backward"})
        trainer = fit(model, made, guard, logger=logger, log_every_n_steps=1, precision=precision)
        assert all((incident.cause.phase != "unknown") == diagnose for incident in guard.incidents)
        tensors = [training_state(trainer), model.total, model.metric.compute(), dict(trainer.callback_metrics)]
        plain = [model.calls, model.recent, model.by_name, list(model.counts), vars(model.meter), guard.stats]
        return [*tensors, torch.get_rng_state()], [*plain, read_scalars(logger.log_dir)]

    (tensors, plain), (expected_tensors, expected_plain) = run(True), run(False)
    assert_identical(tensors, expected_tensors)
    assert plain == expected_plain


def raising(error):
    def misbehave(batch):
        raise error

    return misbehave


@pytest.mark.parametrize(
    ("misbehave", "why", "warns"),
    [
        (raising(KeyError("lost")), "it raised KeyError: 'lost'", 1),
        (raising(torch.OutOfMemoryError()), "it ran out of memory", 1),
        (lambda batch: time.sleep(0.3), "it ran past `diagnosis_timeout`", 0),
        (lambda batch: batch[2].fill_(1), "the replay was finite", 0),
    ],
)
@pytest.mark.unguarded
def test_a_replay_that_fails_gives_unknown_with_the_reason(misbehave, why, warns, recwarn):
    class Moody(Model):
        def training_step(self, batch, batch_idx):
            if is_replaying():
                misbehave(batch)
            return self.loss(batch)

    made, guard = (
        make_batches(6, {1: "forward", 3: "forward"}),
        NanGuardCallback(diagnosis_timeout=0.25 if "past" in why else 60),
    )
    trainer = fit(Moody(), made, guard)
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.count, incident.action) == ("unknown", 2, "skip")
    assert why in incident.cause.evidence
    assert sum(why in text for text in ours(recwarn)) == warns
    assert not is_replaying()
    assert_identical(training_state(trainer), training_state(fit(Model(), without(made, [1, 3]))))


def test_metrics_and_modules_that_are_not_registered_keep_no_trace():
    class Hides(Model):
        def __init__(self):
            super().__init__()
            self.metrics, self.teacher = {"train": [MeanMetric(nan_strategy=9.0)]}, (nn.BatchNorm1d(4),)

        def training_step(self, batch, batch_idx):
            self.teacher[0](batch[0])
            self.metrics["train"][0].update(loss := self.loss(batch))
            return loss

    faults = {2: "input", 4: "forward"}
    made, model, plain = make_batches(8, faults), Hides(), Hides()
    fit(model, made, NanGuardCallback())
    fit(plain, without(made, faults))
    assert model.metrics["train"][0].compute() == plain.metrics["train"][0].compute()
    assert_identical(model.teacher[0].state_dict(), plain.teacher[0].state_dict())


def test_a_python_number_that_keeps_the_nan_is_named():
    class Baseline(Model):
        def __init__(self):
            super().__init__()
            self.kept = SimpleNamespace()

        def training_step(self, batch, batch_idx):
            self.kept.baseline = (loss := self.loss(batch)).item()
            return loss

    fit(Baseline(), make_batches(3, {1: "input"}), guard := NanGuardCallback())
    assert "the attribute `kept.baseline` holds NaN" in guard.incidents[0].cause.evidence
    assert "left no trace" not in str(guard.incidents[0])
