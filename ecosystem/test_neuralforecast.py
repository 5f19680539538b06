from pathlib import Path

import pytest
from neuralforecast import NeuralForecast
from neuralforecast.losses.pytorch import DistributionLoss
from neuralforecast.models import NHITS

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, sales, show
from lightning_nanguard import NanGuardCallback

STEPS = 30


def train(frame, *callbacks, **options):
    """Returns the forecaster and the callbacks that ran: it trains deep copies of the models that it is given."""
    usual = {"mlp_units": [[16, 16]] * 3, "windows_batch_size": 16, "max_steps": STEPS, "val_check_steps": 10}
    model = NHITS(7, 14, callbacks=list(callbacks), enable_checkpointing=True, **QUIET | usual | options)
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(frame[["id", "date", "y"]].set_axis(["unique_id", "ds", "y"], axis=1), val_size=7)
    return forecaster, forecaster.models[0].trainer_kwargs["callbacks"]


def test_healthy(guard_warnings):
    forecaster, (guard, *_) = train(sales(), NanGuardCallback())
    assert list(Path().rglob("*.ckpt"))
    assert_same_weights(forecaster.models[0], train(sales())[0].models[0])
    assert_healthy(guard, STEPS, guard_warnings)
    forecaster.save("saved")
    assert NeuralForecast.load("saved").predict().equals(forecaster.predict())


def test_an_outlier():
    frame = sales()
    frame.loc[150, "y"] = 1e20
    with pytest.raises(ValueError, match="Expected parameter df"):
        train(frame, loss=DistributionLoss("StudentT"))
    forecaster, (guard, *_) = train(frame, NanGuardCallback(), loss=DistributionLoss("StudentT"))
    show(guard)
    assert {incident.action for incident in guard.incidents} == {"skip"}
    assert (guard.incidents[0].cause.module, guard.incidents[0].cause.op) == ("loss", "pow")
    assert forecaster.predict()["NHITS"].notna().all()


def test_a_learning_rate_that_is_too_high():
    with pytest.raises(ValueError, match="Expected parameter df"):
        train(sales(), loss=DistributionLoss("StudentT"), learning_rate=100.0)
    forecaster, (guard, *_) = train(sales(), NanGuardCallback(), loss=DistributionLoss("StudentT"), learning_rate=100.0)
    show(guard)
    assert (guard.incidents[0].cause.phase, guard.stats.rollbacks > 0) == ("divergence", True)
    assert forecaster.predict()["NHITS"].notna().all()


def test_a_scan_without_an_edit(monkeypatch, caplog):
    frame = sales()
    frame.loc[150, "y"] = 1e20
    monkeypatch.setenv("NANGUARD", "scan")
    with pytest.raises(SystemExit, match="1"):
        train(frame, loss=DistributionLoss("StudentT"), windows_batch_size=512)
    assert "`pow` in module `loss`" in caplog.text
    assert not list(Path().rglob("*.ckpt"))
