"""The promises on a GPU. `tests/device/test_sim_promises.py` runs the same tests on the stand-in."""

from functools import partial

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_nanguard import ActivationMonitor, GradientMonitor, LossScaleMonitor, NanGuardCallback, replay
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
    line_of,
    make_batches,
    read_scalars,
    reproduced,
    training_state,
    without,
)

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(("precision", "fused"), [*((each, False) for each in PRECISIONS), ("16-mixed", True)])
def test_bit_for_bit(device, precision, fused):
    def run(made, *callbacks):
        model = Model(partial(adam, fused=fused), decaying, batch_norm=True)
        return training_state(fit(model, made, *callbacks, **device.options(precision)))

    faults = {0: "input", 6: "forward"}
    made = make_batches(9, faults)
    actual = run(made, NanGuardCallback(snapshot_every_n_steps=3), ActivationMonitor(every_n_steps=2))
    assert_identical(actual, run(without(made, faults)))


def test_a_rollback_from_host_memory(device):
    history = History()
    fit(
        Model(adam),
        make_batches(22),
        NanGuardCallback(snapshot_every_n_steps=5),
        Sabotage([17]),
        history,
        **device.options(),
    )
    assert_identical(history.states[19]["model"], history.states[15]["model"])
    assert_identical(*(history.states[step]["optimizers"][0]["state"] for step in (19, 15)))


@pytest.mark.parametrize(("phase", "op"), [("forward", "log"), ("backward", "sqrt")])
def test_diagnosis_and_replay_with_dropout(device, phase, op):
    (incident,) = reproduced(Model(dropout=0.5), make_batches(4, {2: phase}), **device.options())
    assert (incident.cause.op, incident.cause.line, incident.cause.rows) == (
        op,
        line_of(f"{phase} culprit"),
        (BAD_ROW,),
    )
    assert incident.cause.evidence.startswith(replay(incident.path, Model(dropout=0.5).to(device.name)).evidence)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_a_healthy_step_waits_for_the_device_once(device, precision):
    def waits(*callbacks):
        totals, options = [], device.options(precision) | {"logger": TensorBoardLogger("logs"), "log_every_n_steps": 10}
        with device.counting_waits() as count:
            counter = LambdaCallback(on_train_batch_start=lambda *args: totals.append(count()))
            fit(Model(adam, batch_norm=True), make_batches(18), counter, *callbacks, **options)
        return totals[17] - totals[5]

    assert (waits(), waits(NanGuardCallback())) == (12 * (precision == "16-mixed"), 12)  # The scaler's becomes ours.
    assert waits(GradientMonitor(), LossScaleMonitor()) == waits()


def test_a_monitor_logs_each_step_though_it_reads_it_late(device):
    def scalars(name, **options):
        logger, made = TensorBoardLogger(name), make_batches(6, {5: "backward"})
        fit(Model(), made, GradientMonitor(), logger=logger, log_every_n_steps=1, **options)
        return read_scalars(logger.log_dir)

    late, at_once = scalars("late", **device.options()), scalars("at once")
    assert late["nanguard/grad_norm"] == pytest.approx(at_once["nanguard/grad_norm"], rel=1e-3)
    assert late["nanguard/nonfinite_parameters"] == {0: 0, 1: 0, 2: 0, 3: 0, 4: 0, 5: 4}
    assert late["nanguard_nonfinite/net.0.weight"] == {5: 1}
