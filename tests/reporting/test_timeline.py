"""When the tab's records are written, and what they keep."""

import math
import time
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from lightning_nanguard import GradientMonitor
from lightning_nanguard.core.formats import events
from lightning_nanguard.dashboard import history
from tests.helpers import Model, fit, guarded, make_batches, one_line, sgd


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
    assert [record.arrays["steps"][-1] for record in records[1:]] == [*range(1, 400, 4), 799]
    assert len(records[-1].arrays["nonfinite"]) == 1
    run = history.join(records)
    assert run.heat["nonfinite"].starts.tolist() == run.heat["nonfinite"].ends.tolist() == list(range(1, 800, 4))
    assert [step for step, *_ in run.incidents[0]["events"]] == list(range(1, 800, 4))


def test_the_loss_does_not_dip_at_an_epochs_partial_step():
    model, logger = Model(optimizer=lambda parameters: sgd(parameters, lr=0.0)), TensorBoardLogger("logs")
    guarded(model, make_batches(1) * 5, logger=logger, accumulate_grad_batches=4, max_epochs=2)
    losses = history.join(records_in(logger)).loss_and_scale[:, 0]
    assert losses == pytest.approx([losses[0]] * 4)


def test_a_repeat_has_its_own_rows_and_its_own_step_in_the_text_tab():
    made = make_batches(30, {3: "forward"})
    made[12][2][4, 0] = 0
    guard = guarded(Model(), made, logger=(logger := TensorBoardLogger("logs")))
    assert "batch 12 of epoch 0, global step 12; module `gate`; rows 4" in one_line(guard.incidents[0])
    texts = EventAccumulator(logger.log_dir, size_guidance={"tensors": 0}).Reload()
    (tag,) = [tag for tag in texts.Tags()["tensors"] if "incident" in tag]
    assert [event.step for event in texts.Tensors(tag)] == [3, 12]


def test_a_log_folder_that_is_not_on_a_disk(tmp_path):
    logger = TensorBoardLogger(f"memory://{tmp_path.name}")
    guard = guarded(Model(), make_batches(8, {3: "forward"}), logger=logger)
    assert guard.incidents[0].path.startswith(logger.log_dir)
    fsspec.filesystem("memory").get(logger.log_dir, "copy", recursive=True)
    assert records_in(SimpleNamespace(log_dir="copy"), "summary")[-1].header["totals"]["faults"] == 1


def test_a_monitor_takes_a_mask_among_the_weights_for_no_trouble():
    model = Model()
    model.mask = torch.nn.Parameter(torch.tensor([0, -math.inf]), requires_grad=False)
    fit(model, make_batches(3), GradientMonitor(), logger=(logger := TensorBoardLogger("logs")))
    assert records_in(logger, "summary")[-1].header["health"].first_trouble is None
