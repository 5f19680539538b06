import lightning.pytorch as pl
import pytest
import torch
from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

from ecosystem.common import QUIET, assert_healthy, assert_same_weights, sales, show
from lightning_nanguard import NanGuardCallback


def train(frame, *callbacks, learning_rate=0.01, **options):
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
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=8, learning_rate=learning_rate)
    trainer = pl.Trainer(callbacks=list(callbacks), max_epochs=2, **QUIET | options)
    trainer.fit(model, data.to_dataloader(batch_size=32), validation)
    return model, trainer.checkpoint_callback.best_model_path, validation


def test_healthy(guard_warnings):
    model, path, validation = train(sales(), guard := NanGuardCallback(), gradient_clip_val=0.1)
    assert_same_weights(model, train(sales(), gradient_clip_val=0.1)[0])
    assert_healthy(guard, 24, guard_warnings)
    loaded = TemporalFusionTransformer.load_from_checkpoint(path, weights_only=False)  # Its encoders are pickled.
    assert torch.equal(*(each.predict(validation, trainer_kwargs=dict(QUIET)) for each in (loaded, model)))


def test_a_learning_rate_that_is_too_high():
    """The library puts a constant in place of a NaN loss, and backward raises on that."""
    with pytest.raises(RuntimeError, match="does not require grad"):
        train(sales(), learning_rate=1e4)
    model, _, validation = train(sales(), guard := NanGuardCallback(), learning_rate=1e4)
    show(guard)
    assert (guard.incidents[-1].action, guard.incidents[-1].cause.phase) == ("rollback", "divergence")
    assert model.predict(validation, trainer_kwargs=dict(QUIET)).isfinite().all()
