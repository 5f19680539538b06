"""What the runs share: a Trainer's options, a few time series, and the checks."""

import numpy as np
import pandas as pd
import torch

QUIET = {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False, "enable_model_summary": False}


def sales(series=4, days=120):
    """Columns `id`, `day`, `date`, `price` and `y`: a weekly pattern with noise."""
    rng, day = np.random.default_rng(0), np.tile(np.arange(days), series)
    price = rng.uniform(1, 2, len(day))
    return pd.DataFrame(
        {
            "id": np.repeat([f"shop{index}" for index in range(series)], days),
            "day": day,
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D"),
            "price": price,
            "y": 10 + 3 * np.sin(day * 2 * np.pi / 7) - price + rng.normal(0, 0.3, len(day)),
        }
    )


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def is_finite(model):
    return all(weight.isfinite().all() for weight in model.parameters())


def assert_healthy(guard, steps, guard_warnings):
    assert (guard.stats.steps, guard.stats.skipped_steps, guard.incidents, guard_warnings) == (steps, 0, [], [])


def show(guard):
    """For `ARGS=-s`."""
    print("", guard.stats, *guard.incidents, sep="\n")
