"""What only a GPU can show."""

import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_nanguard import ActivationMonitor, NanGuardCallback, replay
from tests.helpers import (
    BAD_ROW,
    PRECISIONS,
    History,
    Model,
    Sabotage,
    adam,
    assert_identical,
    decaying,
    fit,
    guarded,
    line_of,
    make_batches,
    training_state,
    without,
)

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fused", [False, True])
def test_bit_for_bit(precision, fused):
    def run(made, *callbacks):
        model = Model(partial(adam, fused=fused), decaying, batch_norm=True)
        return training_state(fit(model, made, *callbacks, accelerator="cuda", precision=precision))

    faults = {0: "input", 9: "forward"}
    made = make_batches(16, faults)
    actual = run(made, NanGuardCallback(snapshot_every_n_steps=3), ActivationMonitor(every_n_steps=2))
    assert_identical(actual, run(without(made, faults)))


def test_a_rollback_from_pinned_memory():
    history = History()
    fit(
        Model(adam),
        make_batches(22),
        NanGuardCallback(snapshot_every_n_steps=5),
        Sabotage([17]),
        history,
        accelerator="cuda",
    )
    assert_identical(history.states[19]["model"], history.states[10]["model"])
    assert_identical(*(history.states[step]["optimizers"][0]["state"] for step in (19, 10)))


@pytest.mark.parametrize(("phase", "op"), [("forward", "log"), ("backward", "sqrt")])
def test_diagnosis_and_replay_with_dropout(phase, op):
    (incident,) = guarded(Model(dropout=0.5), make_batches(4, {2: phase}), accelerator="cuda").incidents
    assert (incident.cause.op, incident.cause.line, incident.cause.rows) == (
        op,
        line_of(f"{phase} culprit"),
        (BAD_ROW,),
    )
    assert replay(incident.path, Model(dropout=0.5).cuda()).evidence == incident.cause.evidence


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_healthy_step_waits_for_the_device_once(precision):
    def syncs(*callbacks):
        def switch(trainer, *args):
            torch.cuda.set_sync_debug_mode("warn" if 20 <= trainer.global_step < 80 else "default")

        model, logger = Model(adam, batch_norm=True), TensorBoardLogger("logs")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            options = {"accelerator": "cuda", "precision": precision, "logger": logger}
            fit(model, make_batches(81), LambdaCallback(on_train_batch_start=switch), *callbacks, **options)
        return sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)

    assert syncs(NanGuardCallback()) - syncs() <= 60
