import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning_nanguard.core.trend import Trend


def ever_spikes(values):
    trend = Trend("loss", floor=1.0)
    for step, value in enumerate(values):
        trend.add(step, value)
        if trend.spiking:
            return True
    return False


CALM = {
    "falling": lambda rng, step: 50 * 0.99**step * rng.lognormvariate(0, 1),
    "bouncing near zero": lambda rng, step: 10 ** rng.uniform(-12, -1) if step > 50 else 0.9**step,
    "mostly zero": lambda rng, step: rng.choice([0, 0, 0, 0.5]),
    "switched on late": lambda rng, step: (step > 50) * rng.uniform(2, 5),
    "negative": lambda rng, step: -(1.01**step) + rng.gauss(0, 1),
    "crossing zero": lambda rng, step: 5 * math.sin(step / 100) + rng.gauss(0, 0.01),
    "lone outliers": lambda rng, step: 1e6 if step % 7 == 6 else rng.uniform(1, 2),
    "with gaps": lambda rng, step: rng.choice([math.nan, math.inf, 2.0]),
}


@pytest.mark.parametrize("name", CALM)
@pytest.mark.parametrize("seed", range(5))
def test_ordinary_series_do_not_spike(name, seed):
    rng = random.Random(seed)
    assert not ever_spikes(CALM[name](rng, step) for step in range(2500))


@given(st.floats(1.02, 10), st.sampled_from([1e-4, 1, 1e4, -3]), st.integers(10, 300))
def test_steady_growth_is_noticed_within_six_orders_of_magnitude(rate, level, calm_steps):
    growth = [max(abs(level), 0.01) * rate**step for step in range(int(6 / math.log10(rate)) + 1)]
    assert ever_spikes([level] * calm_steps + growth)


@pytest.mark.parametrize("level", [1, -1])
def test_a_lasting_shift_becomes_the_usual_level(level):
    trend = Trend("loss", floor=1.0)
    for step in range(1300):
        trend.add(step, level if step < 100 else 1e4)
    assert not trend.spiking


@pytest.mark.parametrize("rate", [1.02, 1.1, 1.5])
def test_a_gradual_rise_is_the_usual_level_once_it_has_stopped(rate):
    trend, rise = Trend("loss", floor=1.0), [rate**step for step in range(int(4 / math.log10(rate)))]
    for step, value in enumerate([1] * 50 + rise):
        trend.add(step, value)
    assert trend.spike().start.value < 4
    for step in range(len(rise) // 2 + 40):
        trend.add(50 + len(rise) + step, rise[-1])
    assert trend.spike() is None


@pytest.mark.parametrize(("rate", "spikes"), [(1, False), (0.95, False), (1.2, True)])
def test_a_jump_is_the_usual_level_after_20_values_unless_it_climbs_on(rate, spikes):
    trend = Trend("loss", floor=1.0)
    for step, value in enumerate([1] * 50 + [1e4 * rate**since for since in range(20)]):
        trend.add(step, value)
    assert trend.spiking is spikes
