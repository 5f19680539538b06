"""The cases of the zoo whose guilty samples are known."""

from pathlib import Path

import pytest

from lightning_nanguard import NanGuardCallback
from tests.diagnosis.samples import finite_blow_up
from tests.diagnosis.test_zoo import NAMES, first_loss, load, train
from tests.samples import named


@pytest.mark.parametrize("name", [name for name in NAMES if "samples" in load(name).TRUTH])
def test_the_guilty_samples_and_no_others_are_named(name):
    case, guard = load(name), NanGuardCallback(**load(name).TRUTH.get("guard", {}))
    train(case, guard)
    assert named(guard) == case.TRUTH["samples"]
    if case.TRUTH.get("in_loader"):
        cause = guard.incidents[0].cause
        assert Path(cause.file).read_text().splitlines()[cause.line - 1].endswith("# culprit")


def test_a_finite_blow_up_is_skipped_and_the_run_learns():
    truth = finite_blow_up.TRUTH
    model, halted = train(finite_blow_up, guard := NanGuardCallback(**truth["guard"]))
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.total_batch_idx) == (truth["phase"], truth["first_bad_batch"])
    assert (list(incident.cause.rows), named(guard)) == (truth["rows"], truth["samples"])
    assert (halted, guard.stats.rollbacks) == (False, 0)
    assert first_loss(finite_blow_up, model.state_dict()) < first_loss(finite_blow_up) / 2
