"""When the tab's records are written, and what they keep."""

import math
import time
from pathlib import Path

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lightning_nanguard import GradientMonitor
from lightning_nanguard.core.formats import events
from lightning_nanguard.dashboard import history
from tests.helpers import Model, fit, guarded, make_batches


def records_in(logger, kind="steps"):
    (file,) = Path(logger.log_dir).glob("events*")
    values = [value for event in LegacyEventFileLoader(str(file)).Load() for value in event.summary.value]
    found = [
        events.decode(value.tensor.string_val[0])
        for value in values
        if value.metadata.plugin_data.plugin_name == "nanguard"
    ]
    return [record for record in found if record.header["kind"] == kind]


def test_a_run_full_of_faults_writes_a_bounded_number_of_records_and_keeps_every_step(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    guarded(Model(), make_batches(4, {1: "input"}) * 200, logger=(logger := TensorBoardLogger("logs")))
    records = records_in(logger)
    assert [record.arrays["steps"][-1] for record in records] == [*range(1, 400, 4), 799]
    assert len(records[-1].arrays["nonfinite"]) == 1
    run = history.join(records)
    assert run.heat["nonfinite"].starts.tolist() == run.heat["nonfinite"].ends.tolist() == list(range(1, 800, 4))
    assert [step for step, _ in run.incidents[0]["events"]] == list(range(1, 800, 4))


def test_a_monitor_takes_a_mask_among_the_weights_for_no_trouble():
    model = Model()
    model.mask = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    fit(model, make_batches(3), GradientMonitor(), logger=(logger := TensorBoardLogger("logs")))
    assert records_in(logger, "summary")[-1].header["health"].first_trouble is None
