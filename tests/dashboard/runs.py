"""A folder of real runs, each broken in its own way."""

import contextlib
import io
import math
import multiprocessing
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn

from lightning_nanguard import ActivationMonitor, GradientMonitor, NanGuardCallback, TrainingHaltedError
from lightning_nanguard.adapters.lightning.loggers import loggers_of
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.formats import events
from lightning_nanguard.reporting import timeline
from tests.helpers import (
    ROOT,
    Gate,
    Manual,
    Model,
    Sabotage,
    amp,
    fit,
    guarded,
    loader,
    make_batches,
    make_trainer,
    sgd,
)

SPIKES = {"rollback_on_spike": True}
MARKUP = "<img src=x onerror=alert(1)>"
LONG = "a sweep over the learning rate, with a long name"
FORKED = dict.fromkeys([4, 12, 15, 16, 17], "input")
CULPRITS = {1101: "extra.200", 1102: "extra.7", 1103: "extra.90"}


class Named(Model):
    def __init__(self):
        super().__init__()
        self.add_module(MARKUP, Gate())

    def loss(self, batch):
        return getattr(self, MARKUP)(self.net(batch[0]), batch[2]).square().mean()


class Wide(Model):
    """It has 302 parameters, and the gradient of each of `CULPRITS` is NaN at its step."""

    def __init__(self):
        super().__init__()
        self.extra = nn.ParameterList(torch.ones(2) for _ in range(298))
        for step, name in CULPRITS.items():
            self.get_parameter(name).register_hook(lambda g, step=step: g * math.nan if self.global_step == step else g)

    def loss(self, batch):
        return super().loss(batch) + sum(self.get_parameter(name).square().sum() for name in CULPRITS.values())


class Evaluated(Model):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))

    test_step = validation_step


class Crashing(Evaluated):
    def __init__(self, hook):
        super().__init__()
        setattr(self, hook, lambda *args: 1 / 0)


class Hot(Model):
    """At a rate of 10 its loss climbs to some hundreds, and stays finite."""

    def __init__(self, rate, width=128):
        super().__init__(optimizer=lambda parameters: sgd(parameters, lr=rate))
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 4))

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), (batch[0] + batch[0].sum(0).sin()).argmax(1))


def board(folder, name):
    return {"logger": TensorBoardLogger(folder, name="", version=name), "default_root_dir": folder}


def at_step(step, action):
    return LambdaCallback(on_train_batch_start=lambda trainer, *args: trainer.global_step == step and action(trainer))


def raising(error):
    def action(trainer):
        raise error

    return action


def huge_scale(trainer):
    trainer.precision_plugin.scaler.update(2.0**40)


def _killed_an_hour_ago(folder):
    time.time = lambda now=time.time: now() - 3600
    made = make_batches(320, dict.fromkeys(range(300, 320), "forward"))
    guarded(Model(), made, at_step(308, lambda _: os.kill(os.getpid(), signal.SIGKILL)), **board(folder, "killed"))


def _damaged_records():
    header = {"kind": "layers", "fit": "x", "lineage": [], "first_step": 0, "started": 0.0, "number": 0, "step": 0}
    whole = events.encode(events.Record(header, {"layers": np.ones((2, 8), np.uint16)}))
    pickled = io.BytesIO()
    np.savez(pickled, header=np.array([object()]))
    misshapen = events.encode(events.Record(header, {"layers": np.ones(3)}))
    return [b"", whole[:50], pickled.getvalue(), misshapen, events.encode(events.Record(header | {"step": "7"}, {}))]


def write(folder):
    def run(name, model, made, *callbacks, **options):
        return guarded(model, made, *callbacks, **board(folder, name), **options)

    (child := multiprocessing.get_context("fork").Process(target=_killed_an_hour_ago, args=[folder])).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL

    run("healthy", Model(), make_batches(20))
    run("wide", Wide(), make_batches(100) * 12, guard={"diagnose": False})
    for rate, action in [(0.01, "rollback"), (10, "rollback"), (10, "warn")]:
        run(f"{LONG} {rate} {action}", Hot(rate), make_batches(200), guard=SPIKES | {"action": action})
    fit(Hot(2), make_batches(5), **board(folder, "unguarded"))
    run("two optimizers", Manual(), make_batches(40, {30: "forward"}))
    run("warned", Model(), make_batches(20), Sabotage([19]), guard={"action": "warn"})
    run("skips", Model(), make_batches(32), at_step(20, huge_scale), plugins=[amp()], guard={"diagnose": False})
    made, callbacks = make_batches(300, {50: "forward", 130: "forward"}), [ActivationMonitor(every_n_steps=10)]
    run("troubled", Named(), made, Sabotage([220]), *callbacks, plugins=[amp(2.0**18, growth_interval=90)])

    fit(Model(), make_batches(5), ActivationMonitor(), **board(folder, "layers alone"))
    fit(Model(), make_batches(20), GradientMonitor(), Sabotage([19]), **board(folder, "monitored"))
    callbacks = [GradientMonitor(), Sabotage([19]), ActivationMonitor(every_n_steps=10)]
    fit(Model(), make_batches(40), *callbacks, **board(folder, "nan layers"))

    bad = loader(make_batches(4, {1: "forward", 2: "forward"}))
    trainer = make_trainer(NanGuardCallback(), max_epochs=2, **board(folder, "validated"))
    trainer.fit(Evaluated(), loader(make_batches(20)), bad)
    run("trained and tested", Model(), make_batches(20))
    for name in ("tested", "trained and tested"):
        make_trainer(NanGuardCallback(), **board(folder, name)).test(Evaluated(), bad, verbose=False)

    with contextlib.suppress(ZeroDivisionError):
        run("crashed", Model(), make_batches(20), at_step(15, raising(ZeroDivisionError())))
    for hook in ("configure_optimizers", "validation_step", "test_step"):
        trainer = make_trainer(NanGuardCallback(), num_sanity_val_steps=1, **board(folder, hook))
        with contextlib.suppress(ZeroDivisionError):
            trainer.fit(model := Crashing(hook), loader(make_batches(20)), loader(make_batches(1)))
            trainer.test(model, loader(make_batches(1)))
    with contextlib.suppress(SystemExit):
        run("interrupted", Model(), make_batches(20), at_step(15, raising(SystemExit(143))))

    made = make_batches(90, {3: "backward", 63: "forward", 64: "forward"})
    with pytest.raises(TrainingHaltedError) as raised:
        run("halted", Model(), made, guard={"action": "halt", "patience": 2, "dirpath": folder.parent})
    run("resumed", Model(), make_batches(90), max_steps=90, ckpt_path=raised.value.checkpoint_path)
    with pytest.raises(TrainingHaltedError):
        run("left halted", Model(), made, guard={"action": "halt", "patience": 2, "dirpath": folder.parent})

    saver, made = ModelCheckpoint(folder.parent, every_n_train_steps=10, save_top_k=-1), make_batches(20, FORKED)
    with pytest.raises(TrainingHaltedError):
        run("trunk", Model(), made, saver, guard={"action": "halt", "patience": 3})
    run("branch", Model(), make_batches(20), ckpt_path=folder.parent / "epoch=0-step=10.ckpt")
    with contextlib.suppress(KeyError), pytest.MonkeyPatch.context() as patch:
        patch.setattr(NanGuardCallback, "on_exception", lambda *args: None)  # As if it were killed.
        trainer = make_trainer(NanGuardCallback(), num_sanity_val_steps=1, **board(folder, "starting"))
        (model := Evaluated()).validation_step = lambda batch: {}[0]
        trainer.fit(model, loader(made), loader(made))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "_FLUSH_STEPS", 2)  # More records than TensorBoard would keep under one tag.
        run("many records", Model(), make_batches(600, dict.fromkeys(range(5, 600, 10), "input")))

    trainer = fit(Model(), make_batches(5), NanGuardCallback(), **board(folder, "damaged"))
    for number, data in enumerate(_damaged_records()):
        loggers_of(trainer, Console(speaks=True)).records({events.tag("x", number): data}, number)
    trainer.logger.finalize("success")

    for version in (1, 2):
        (folder / f"version {version}").mkdir()
        shutil.copy(ROOT / f"tests/formats/v{version}/events.out.tfevents.0", folder / f"version {version}")
