"""The cases of the zoo whose bad samples are known."""

from pathlib import Path

import pytest

from lightning_nanguard import NanGuardCallback
from tests.diagnosis.test_zoo import NAMES, load, train
from tests.samples import named


@pytest.mark.parametrize("name", [name for name in NAMES if "samples" in load(name).TRUTH])
def test_the_bad_samples_and_no_others_are_named(name):
    case, guard = load(name), NanGuardCallback(**load(name).TRUTH.get("guard", {}))
    train(case, guard)
    assert named(guard) == case.TRUTH["samples"]
    if case.TRUTH.get("in_loader"):
        cause = guard.incidents[0].cause
        assert Path(cause.file).read_text().splitlines()[cause.line - 1].endswith("# culprit")
