import lightning.pytorch as pl
import torch
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, sales
from lightning_nanguard import NanGuardCallback


def train(kind, frame, *callbacks, learning_rate=0.01, **options):
    pl.seed_everything(0)
    data = TimeSeriesDataSet(
        frame,
        time_idx="day",
        target="y",
        group_ids=["id"],
        max_encoder_length=14,
        max_prediction_length=7,
        time_varying_known_reals=["price"],
        time_varying_unknown_reals=["y"],
    )
    validation = TimeSeriesDataSet.from_dataset(data, frame, predict=True).to_dataloader(train=False)
    model = kind.from_dataset(data, hidden_size=8, learning_rate=learning_rate)
    trainer = pl.Trainer(callbacks=list(callbacks), max_epochs=2, **QUIET | options)
    trainer.fit(model, data.to_dataloader(batch_size=32), validation)
    return model, trainer.checkpoint_callback.best_model_path, validation


def test_healthy(guard_warnings):
    kind, guard = TemporalFusionTransformer, NanGuardCallback()
    model, path, validation = train(kind, sales(), guard, gradient_clip_val=0.1)
    assert_same_weights(model, train(kind, sales(), gradient_clip_val=0.1)[0])
    assert_healthy(guard, 24, guard_warnings)
    loaded = kind.load_from_checkpoint(path, weights_only=False)  # The library pickles its encoders.
    assert torch.equal(*(each.predict(validation, trainer_kwargs=dict(QUIET)) for each in (loaded, model)))
