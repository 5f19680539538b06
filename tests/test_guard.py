"""Draws set-ups and schedules of faults, and looks for a broken promise."""

import copy
import math
import pickle
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import (
    PRECISIONS,
    Manual,
    Model,
    Sabotage,
    adam,
    assert_identical,
    at_batch,
    decaying,
    fit,
    fit_as_is,
    held_out_loss,
    is_finite,
    loader,
    make_batches,
    make_trainer,
    sgd,
    training_state,
    without,
)
from tests.runtime.test_batch_containers import CONTAINERS, UNPICKLABLE, ByName, packed
from tests.runtime.test_optimizers import OWN

BATCHES = 12


@st.composite
def setups(draw):
    manual, fused = draw(st.booleans()), draw(st.booleans())
    precision = draw(st.sampled_from(PRECISIONS))
    options = {"precision": precision, "max_epochs": draw(st.integers(1, 2))}
    if not manual:
        options["accumulate_grad_batches"] = draw(st.integers(1, 3))
        if not fused and (algorithm := draw(st.sampled_from([None, "norm", "value"]))):
            options |= {"gradient_clip_val": 0.3, "gradient_clip_algorithm": algorithm}
    optimizer = partial(adam, fused=True) if fused else draw(st.sampled_from([sgd, adam]))
    model = {
        "optimizer": optimizer,
        "scheduler": draw(st.sampled_from([None, decaying])),
        "batch_norm": draw(st.booleans()),
    }
    return partial(Manual if manual else Model, **model), options


def schedules(*kinds):
    return st.dictionaries(st.integers(0, BATCHES - 1), st.sampled_from(kinds), max_size=3)


@settings(max_examples=40)
@given(setups(), st.data())
def test_faulty_batches_leave_no_trace(setup, data):
    make_model, options = setup
    faults = data.draw(schedules("input", "forward", *(["backward"] * (options["precision"] != "16-mixed"))))
    size = options.get("accumulate_grad_batches", 1)
    dropped = [index for index in range(BATCHES) if index // size in {fault // size for fault in faults}]
    made, guard = make_batches(BATCHES, faults), NanGuardCallback(snapshot_every_n_steps=2)
    actual = training_state(fit(make_model(), made, guard, **options))
    assert_identical(actual, training_state(fit(make_model(), without(made, dropped), **options)))
    assert guard.stats.faults == len(dropped) // size * options["max_epochs"]
    assert all(incident.cause.phase == faults[incident.batch_idx] for incident in guard.incidents)


@settings(max_examples=30)
@given(
    setups(),
    schedules("input", "forward", "backward"),
    st.sets(st.integers(0, 2 * BATCHES), max_size=3),
    st.sampled_from([float("nan"), float("inf"), 6e4]),
    st.fixed_dictionaries(
        {
            "action": st.sampled_from(["rollback", "halt"]),
            "patience": st.integers(1, 3),
            "max_rollbacks": st.integers(0, 2),
            "diagnose": st.booleans(),
        }
    ),
    st.sampled_from([None, CSVLogger, TensorBoardLogger]),
)
def test_no_checkpoint_holds_nonfinite_state(setup, faults, breaks, value, keywords, logger):
    make_model, options = setup

    with tempfile.TemporaryDirectory() as folder:

        def check_the_disk(*args):
            for path in Path(folder).rglob("*.ckpt"):
                saved = torch.load(path, weights_only=True)
                assert is_finite([saved["state_dict"], saved["optimizer_states"]])

        guard = NanGuardCallback(snapshot_every_n_steps=2, dirpath=folder, **keywords)
        callbacks = [Sabotage(breaks, value), guard, LambdaCallback(on_train_batch_start=check_the_disk)]
        saver = ModelCheckpoint(folder, every_n_train_steps=3)
        trainer = make_trainer(*callbacks, saver, logger=logger(folder) if logger else False, **options)
        left = None
        try:
            trainer.fit(make_model(), loader(make_batches(BATCHES, faults)))
            assert is_finite(training_state(trainer))
        except TrainingHaltedError as error:
            left = error.checkpoint_path
        assert left is None or Path(left).exists()
        check_the_disk()


STEPS = 30
BAD_DATA = ("input", "forward", "backward")
BAD_WEIGHTS = {"nan weight": math.nan, "huge weight": 1e30}
COPIES = {
    "module": lambda trainer: copy.deepcopy(trainer.lightning_module),
    "callbacks": lambda trainer: pickle.dumps([each for each in trainer.callbacks if type(each) is NanGuardCallback]),
    "optimizers": lambda trainer: copy.deepcopy(trainer.optimizers),
    "checkpoint": lambda trainer: trainer.save_checkpoint("saved.ckpt"),
}


class Troubled(ByName):
    """Has the faults that lie in the step and not in the data."""

    def __init__(self, faults, **options):
        super().__init__(**options)
        self.faults = faults

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        match self.faults.get(batch_idx):
            case "empty mean":
                return loss + loss[None][:0].mean()
            case "raises":
                torch.distributions.Normal(loss * math.inf * 0, 1)
            case "empty batch":
                return loss[None][:0].mean()
        return loss


@st.composite
def troubles(draw):
    """A few streaks of faults, as {batch: kind}. Weights go bad once at most."""
    faults = {}
    for kind in draw(st.lists(st.sampled_from([*BAD_DATA, "empty mean", "empty batch", "raises"]), max_size=2)):
        start = draw(st.integers(0, STEPS - 1))
        faults |= dict.fromkeys(range(start, start + draw(st.sampled_from([1, 2, 7]))), kind)
    if kind := draw(st.sampled_from([None, None, *BAD_WEIGHTS])):
        faults[draw(st.integers(2, STEPS - 3))] = kind  # It takes a step to show weights that are huge but finite.
    return faults


@settings(max_examples=40)
@given(
    faults=troubles(),
    container=st.sampled_from([name for name in CONTAINERS if name not in UNPICKLABLE]),
    optimizer=st.sampled_from([sgd, adam, *OWN]),
    batch_norm=st.booleans(),
    accumulate=st.integers(1, 2),
    copies=st.dictionaries(st.integers(0, STEPS - 1), st.sampled_from(list(COPIES)), max_size=3),
    hook=st.sampled_from(["on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end"]),
    patience=st.sampled_from([3, 10]),
)
def test_any_mix_of_troubles_ends_with_a_model_that_is_not_ruined(
    faults, container, optimizer, batch_norm, accumulate, copies, hook, patience
):
    def run(*callbacks):
        model = Troubled(faults, optimizer=optimizer, batch_norm=batch_norm)
        breaks = [Sabotage([index], BAD_WEIGHTS[kind]) for index, kind in faults.items() if kind in BAD_WEIGHTS]
        made = packed(make_batches(STEPS, faults), CONTAINERS[container])
        with suppress(TrainingHaltedError):  # A halted run is judged by the weights that it leaves.
            fit_as_is(model, made, *breaks, *callbacks, accumulate_grad_batches=accumulate)
        return model

    guard = NanGuardCallback(patience=patience, snapshot_every_n_steps=3, save_reproductions=0)
    model = run(guard, *(at_batch(index, COPIES[what], hook) for index, what in copies.items()))
    untrained = held_out_loss(Model(batch_norm=batch_norm))
    assert held_out_loss(model) <= 1.05 * untrained  # A few noisy steps may be all that is kept.
    if "raises" in faults.values():
        return  # The unguarded run has no end to compare with.
    plain = run()
    if not guard.stats.skipped_steps and not guard.stats.rollbacks:
        assert_identical(model.state_dict(), plain.state_dict())
