"""The verdict on a run, from exact sequences of steps."""

import math
import random

import pytest
from lightning_nanguard.core.health_tracker import HealthTracker

from lightning_nanguard.core.formats import callback_state
from lightning_nanguard.core.health import assess
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.trouble import Verdict

STEPS = {
    ".": (Verdict.HEALTHY, False, 2.0),
    "^": (Verdict.HEALTHY, False, 1e8),
    "o": (Verdict.OVERFLOW, True, 2.0),
    "x": (Verdict.FAULT, True, math.nan),
    "h": (Verdict.HARMLESS, False, math.nan),
    "-": (Verdict.IDLE, False, math.nan),
}


def verdict(steps, status="finished", **totals):
    """`R` is a rollback, and `|` a checkpoint from which the run is resumed."""
    tracker = HealthTracker((history := RunHistory()).health)
    for letter in steps:
        if letter == "R":
            history.rollbacks += 1
            history.health.note_restore(history.steps - 1)
        elif letter == "|":
            tracker = HealthTracker((history := callback_state.from_dict(callback_state.to_dict(history))).health)
        else:
            tracker.add(history.steps, *STEPS[letter])
            history.count(*STEPS[letter][:2])
    return assess(history.health, history.totals | totals, status)


@pytest.mark.parametrize(
    ("steps", "level", "text"),
    [
        ("o" * 12 + "." * 20 + "o", "good", "Healthy"),
        ("." * 20 + "^" + "." * 5 + "-" * 9, "good", "Healthy"),
        ("", "unknown", "No training steps"),
        ("ooo", "bad", "No step was applied: the model has learned nothing"),
        ("." * 20 + "x", "fair", "Trouble at step 20"),
        ("." * 20 + "x|" + "." * 9, "fair", "Recovered; last trouble at step 20"),
        ("." * 20 + "x" * 10 + "R" + "." * 9, "fair", "Recovered; last trouble at step 29"),
        (("." * 99 + "x") * 4 + "." * 50, "fair", "Occasional faults; the last at step 399"),
        ("." * 20 + "^" * 9 + "." * 9, "fair", "Spike at step 22"),
        ("." * 20 + "^" * 9 + "R" + "." * 9, "fair", "Recovered; last trouble at step 28"),
        ("." * 5 + "h" * 50, "fair", "Non-finite loss on 50 steps"),
        ("." * 200 + "xxx", "bad", "In trouble since step 200: the last 3 steps were faults"),
        ("." * 20 + "o" * 12, "bad", "In trouble since step 20: the last 12 steps were skipped"),
        (".o" * 100, "bad", "In trouble since step 101: 50 of the last 100 steps overflowed"),
        ("." * 20 + "^" * 2000 + "|^^", "bad", "In trouble since step 20: the loss rose by orders of magnitude"),
        (".^" + "^" * 20, "bad", "In trouble since step 1: the loss rose by orders of magnitude"),
    ],
    ids=lambda value: value[-25:],
)
def test_the_verdict(steps, level, text):
    assert verdict(steps).level == level
    assert str(verdict(steps)).startswith(text)


def test_random_faults_that_go_on_to_the_end_are_trouble_wherever_the_last_one_falls():
    choose = random.Random(0).choices
    assert {verdict(choose(".x", [0.7, 0.3], k=300)).level for _ in range(50)} == {"bad"}


def test_only_a_run_without_any_trouble_that_has_not_died_is_healthy():
    assert str(verdict("...", "silent")) == "Stopped writing after step 2"
    assert str(verdict("...", "failed")) == "Ended by an exception after step 2"
    assert str(verdict("...", evaluation_faults=2)) == "2 faults in evaluation"
    assert str(verdict("...", faults=1)) == "Recovered"
    assert verdict("...", "interrupted").level == "good"


def test_the_first_descent_of_the_scale_is_no_trouble_while_it_runs():
    assert [verdict("o" * count, "running").level for count in (10, 30)] == ["fair", "bad"]
