from pathlib import Path

import lightning.pytorch as pl
from gluonts.dataset.pandas import PandasDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, sales
from lightning_nanguard import NanGuardCallback


def dataset(frame):
    options = {"item_id": "id", "timestamp": "date", "target": "y", "feat_dynamic_real": ["price"], "freq": "D"}
    return PandasDataset.from_long_dataframe(frame, **options)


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
