"""What a release has stored opens whole in every later one. The samples in `formats/` are never regenerated.

Each is a run of `Model` over `make_batches(12, {2: "forward"})`, with NaN put into a weight after batches 5 and 8.
"""

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lightning_nanguard import NanGuardCallback, replay
from lightning_nanguard.core import tags
from lightning_nanguard.core.formats import events, incidents
from lightning_nanguard.dashboard import history, view
from tests.helpers import BAD_ROW, ROOT, Model

pytestmark = pytest.mark.parametrize("sample", sorted((ROOT / "tests/formats").iterdir()), ids=lambda path: path.name)


def rollbacks(sample):
    """The count of each of their incidents. Before version 4 the two were one."""
    return [2] if sample.name < "v4" else [1, 1]


def test_callback_state(sample):
    guard = NanGuardCallback()
    guard.load_state_dict(torch.load(sample / "state.pt", weights_only=True))
    assert (guard.stats.steps, guard.stats.faults, guard.stats.rollbacks) == (12, 3, 2)
    assert [(each.cause.phase, each.action, each.count) for each in guard.incidents] == [
        ("forward", "skip", 1),
        *(("optimizer", "rollback", count) for count in rollbacks(sample)),
    ]
    assert guard.state_dict()["policy"]["lr_factor"] == 0.5


def test_incident_folders(sample):
    first, *others = map(incidents.read, incidents.find(str(sample)))
    if sample.name != "v1":
        assert (first.samples, first.stage) == ((2,), "train")
    assert (first.cause.op, first.cause.rows) == ("log", (BAD_ROW,))
    assert [each.count for each in others] == rollbacks(sample)
    assert "shift = gate[:, :1].log()" in str(first)
    cause = replay(first.path, Model())
    assert (cause.op, cause.module, cause.rows) == ("log", "gate", (BAD_ROW,))


def test_event_data(sample):
    loaded = LegacyEventFileLoader(str(sample / "events.out.tfevents.0")).Load()
    values = [value for event in loaded for value in event.summary.value if value.tag.startswith(f"{tags.PLUGIN}/tab/")]
    run = history.join([events.decode(value.tensor.string_val[0]) for value in values])
    shown = view.view(run, None, None, 100, "grad_norm")
    assert np.flatnonzero(shown["marks"]["fault"]).tolist() == [2, 6, 9]
    assert np.flatnonzero(shown["marks"]["rollback"]).tolist() == [6, 9]
    assert shown["heat"]["names"] == [name for name, _ in Model().named_parameters()]
    assert {"weight_norm", "output_peak"} <= set(shown["channels"])
    assert len(shown["incidents"]) == 1 + len(rollbacks(sample))
    assert ("Sample 2" in shown["incidents"][0]["details"]) == (sample.name != "v1")


def test_keys_that_a_stored_state_lacks_take_their_defaults(sample):
    state, guard = torch.load(sample / "state.pt", weights_only=True), NanGuardCallback()
    del state["lineage"], state["policy"]["streak"], state["incidents"][0]["count"]
    guard.load_state_dict(state)
    assert (guard.stats.steps, guard.incidents[0].count, guard.state_dict()["lineage"]) == (12, 1, [])
