import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_nanguard.core.config import Config
from lightning_nanguard.core.policy import Policy
from lightning_nanguard.core.records import Verdict
from lightning_nanguard.core.trend import Trend

# Healthy, idle, overflow, fault, fault in a batch that holds NaN, and ruin.
VERDICTS = dict(zip(".-oFBR", [Verdict.HEALTHY, Verdict.IDLE, Verdict.OVERFLOW, *[Verdict.FAULT] * 3], strict=True))
scripts = st.text(".....-oFFFBBR", max_size=120)
configs = st.builds(
    Config,
    action=st.sampled_from(["rollback", "halt", "warn"]),
    patience=st.integers(1, 6),
    max_fault_rate=st.sampled_from([0, 0.25, 0.5, 1]),
    fault_window=st.integers(1, 20),
    max_rollbacks=st.integers(0, 4),
    rollback_reset_steps=st.integers(1, 12),
)


def play(policy, script):
    """One letter for each step's action, up to a halt: `.` for none, or the action's first."""
    actions = ""
    for step, letter in enumerate(script):
        policy.observe(step, VERDICTS[letter], 1.0, 1.0, bad_batch=letter == "B")
        decision = policy.decide(VERDICTS[letter], bad_batch=letter == "B", ruined=letter == "R")
        actions += decision.action[0] if decision else "."
        if actions[-1] == "r":
            policy.rolled_back()
        elif actions[-1] == "h":
            break
    return actions


@pytest.mark.parametrize(
    ("keywords", "script", "expected"),
    [
        ({"patience": 3}, "FF.FFF.", "ss.ssr."),
        ({"patience": 3}, "Fo-FF", "s..sr"),
        ({"patience": 2, "max_rollbacks": 1}, "FFFF", "srsh"),
        ({"patience": 2, "max_rollbacks": 1, "rollback_reset_steps": 2}, "FF..FF", "sr..sr"),
        ({"patience": 2, "fault_window": 8}, "BBBBB", "ssssh"),
        ({"patience": 2, "action": "halt"}, "BB", "sh"),
        ({"fault_window": 6}, "F.F.F.F.FF", "s.s.s.s.sr"),
        ({"max_fault_rate": 0.29, "patience": 99}, "F" * 30, "s" * 29 + "r"),
        ({}, ".R", ".r"),
    ],
)
def test_exact_sequences(keywords, script, expected):
    assert play(Policy(Config(**keywords)), script) == expected


@given(configs, scripts)
def test_only_faults_get_an_action_and_only_one_that_is_allowed(config, script):
    allowed = {"warn": "w", "halt": "sh", "rollback": "srh"}[config.action]
    for letter, action in zip(script, play(Policy(config), script), strict=False):
        assert action in (allowed if letter in "FBR" else ".")
        assert (letter, action) not in (("R", "s"), ("B", "r"))


@given(configs, scripts)
def test_skipping_never_goes_on_past_the_thresholds(config, script):
    streak, window = 0, []
    for letter, action in zip(script, play(Policy(config), script), strict=False):
        if letter != "-":
            window = [*window, letter in "FBR"][-config.fault_window :]
        streak = 0 if letter == "." else streak + (letter == "F" or (letter == "B" and config.action == "halt"))
        persistent = streak >= config.patience or sum(window) > config.max_fault_rate * config.fault_window
        if letter in "FB" and config.action != "warn":
            assert (action != "s") == persistent
        if action == "r":
            streak, window = 0, []


@given(configs, scripts)
def test_the_cut_follows_the_count_of_rollbacks(config, script):
    policy = Policy(config)
    play(policy, script)
    assert policy.attempts <= config.max_rollbacks
    assert policy.lr_factor == config.rollback_lr_factor ** max(policy.attempts - 1, 0)


@given(configs, scripts, scripts)
def test_a_restored_policy_decides_like_the_original(config, before, after):
    original, restored = Policy(config), Policy(config)
    play(original, before)
    restored.load_state_dict(original.state_dict())
    assert play(restored, after) == play(original, after)


def ever_climbs(values):
    trend = Trend(floor=1.0)
    for step, value in enumerate(values):
        trend.add(step, value)
        if trend.climbing:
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
def test_ordinary_series_do_not_climb(name, seed):
    rng = random.Random(seed)
    assert not ever_climbs(CALM[name](rng, step) for step in range(2500))


@given(st.floats(1.02, 10), st.sampled_from([1e-4, 1, 1e4, -3]), st.integers(10, 300))
def test_steady_growth_is_noticed_within_six_orders_of_magnitude(rate, level, calm_steps):
    growth = [max(abs(level), 0.01) * rate**step for step in range(int(6 / math.log10(rate)) + 1)]
    assert ever_climbs([level] * calm_steps + growth)


@pytest.mark.parametrize("level", [1, -1])
def test_a_lasting_shift_becomes_the_usual_level(level):
    trend = Trend(floor=1.0)
    for step in range(1300):
        trend.add(step, level if step < 100 else 1e4)
    assert not trend.climbing
