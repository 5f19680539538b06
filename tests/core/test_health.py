"""The verdict, as a table."""

import pytest

from lightning_nanguard.core.health import Health, assess
from lightning_nanguard.core.history import RunHistory

RISEN = {"concern": (40, "the loss has risen")}


@pytest.mark.parametrize(
    ("health", "totals", "status", "level", "text"),
    [
        ({}, {}, "finished", "good", "No faults"),
        ({}, {"overflows": 3, "skipped_steps": 3}, "interrupted", "good", "No faults"),
        ({"losses": (2, 1, 1)}, {}, "finished", "good", "No faults: the loss went from 2 to 1"),
        ({"warning": (9, "most layers get no gradient")}, {}, "finished", "fair", "Most layers get no gradient since"),
        ({"warning": (0, "the loss has not fallen")}, {"faults": 1}, "finished", "fair", "The loss has not fallen"),
        ({}, {"steps": 0}, "finished", "unknown", "No training steps"),
        ({}, {}, "silent", "fair", "Stopped writing after step 99"),
        ({}, {"steps": 5, "applied": 0}, "running", "fair", "No step was applied yet"),
        ({}, {"steps": 5, "applied": 0}, "finished", "bad", "No step was applied: the model has learned nothing"),
        ({"last_trouble": 7}, {"faults": 2}, "running", "fair", "2 faults, the last at step 7"),
        ({"harmless": 2}, {"faults": 2}, "finished", "fair", "Non-finite loss on 2 steps: the gradients were finite"),
        ({}, {"evaluation_faults": 1}, "finished", "fair", "1 fault in evaluation"),
        ({"last_restore": 50}, {}, "finished", "fair", "Restored at step 50"),
        ({"last_restore": 50, "is_back": True}, {}, "finished", "fair", "Recovered"),
        (RISEN | {"last_restore": 9, "is_back": True}, {}, "finished", "bad", "In trouble since step 40: the loss has"),
        (RISEN, {}, "silent", "bad", "In trouble since step 40"),
        ({"nonfinite_state": (3, "w")}, {}, "finished", "bad", "In trouble since step 3: NaN or Inf in w"),
        ({"halt_reason": "why"}, {}, "halted", "bad", "Halted at step 99: why"),
        ({}, {}, "failed", "bad", "Ended by an exception after step 99"),
    ],
)
def test_the_verdict(health, totals, status, level, text):
    found = assess(Health(last_step=99, **health), RunHistory(steps=100, applied=100).totals | totals, status)
    assert (found.level, str(found)[: len(text)]) == (level, text)
