"""Draws set-ups and schedules of faults, and looks for a broken promise."""

import tempfile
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
    decaying,
    fit,
    is_finite,
    loader,
    make_batches,
    make_trainer,
    sgd,
    training_state,
    without,
)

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


@settings(max_examples=60)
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


@settings(max_examples=50)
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
def test_no_checkpoint_holds_nonfinite_state(setup, faults, wrecks, value, keywords, logger):
    make_model, options = setup

    with tempfile.TemporaryDirectory() as folder:

        def check_the_disk(*args):
            for path in Path(folder).rglob("*.ckpt"):
                saved = torch.load(path, weights_only=True)
                assert is_finite([saved["state_dict"], saved["optimizer_states"]])

        guard = NanGuardCallback(snapshot_every_n_steps=2, dirpath=folder, **keywords)
        callbacks = [Sabotage(wrecks, value), guard, LambdaCallback(on_train_batch_start=check_the_disk)]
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
