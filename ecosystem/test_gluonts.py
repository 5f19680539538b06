import math
from pathlib import Path

import lightning.pytorch as pl
import numpy as np
import pytest
from gluonts.dataset.pandas import PandasDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, sales, show
from lightning_nanguard import NanGuardCallback


def dataset(frame, future_length=0):
    options = {"item_id": "id", "timestamp": "date", "target": "y", "feat_dynamic_real": ["price"], "freq": "D"}
    return PandasDataset.from_long_dataframe(frame, future_length=future_length, **options)


def train(frame, *callbacks, **options):
    pl.seed_everything(0)
    trainer = QUIET | {"max_epochs": 2, "callbacks": list(callbacks)}
    usual = {"hidden_size": 8, "lags_seq": [1, 7], "batch_size": 4, "num_batches_per_epoch": 15}
    estimator = DeepAREstimator("D", 7, num_feat_dynamic_real=1, trainer_kwargs=trainer, **usual | options)
    return estimator.train(dataset(frame))


def test_healthy(guard_warnings):
    predictor = train(sales(), guard := NanGuardCallback())
    assert_same_weights(predictor.prediction_net, train(sales()).prediction_net)
    assert_healthy(guard, 30, guard_warnings)
    Path("saved").mkdir()
    predictor.serialize(Path("saved"))
    assert_same_weights(Predictor.deserialize(Path("saved")).prediction_net, predictor.prediction_net)


def test_a_missing_covariate():
    frame = sales()
    frame.loc[150, "price"] = math.nan
    with pytest.raises(ValueError, match="Expected parameter df"):
        train(frame)
    predictor = train(frame, guard := NanGuardCallback())
    show(guard)
    assert {(incident.cause.phase, incident.action) for incident in guard.incidents} == {("input", "skip")}
    assert "time_feat']` holds NaN" in guard.incidents[0].cause.evidence
    assert 0 < guard.stats.skipped_steps < 10
    assert all(np.isfinite(forecast.mean).all() for forecast in predictor.predict(dataset(sales(), future_length=7)))


def test_a_scan_without_an_edit(monkeypatch, caplog):
    frame = sales()
    frame.loc[150, "price"] = math.nan
    monkeypatch.setenv("NANGUARD", "scan")
    with pytest.raises(SystemExit, match="1"):
        train(frame)
    assert "time_feat']` holds NaN in column" in caplog.text
