"""Reports in Weights & Biases, offline, and in MLflow's file store. `make test-loggers` installs both."""

import html
from pathlib import Path

import pytest
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from lightning_nanguard.core.records import without_private_data
from tests.dashboard.runs import MARKUP, Named
from tests.helpers import fit, make_batches


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
        **dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path / "home")),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def reports_of_a_halted_run(logger):
    guard = NanGuardCallback(action="halt", patience=2)
    with pytest.raises(TrainingHaltedError):
        fit(Named(), make_batches(9, {1: "input", 3: "forward", 6: "forward", 7: "forward"}), guard, logger=logger)
    reports = {Path(incident.path).name: str(without_private_data(incident)) for incident in guard.incidents}
    kinds = [("Halted" in text, MARKUP in text) for text in reports.values()]
    assert kinds == [(False, False), (False, True), (True, True)]
    return reports


def test_wandb_gets_each_report_as_text():
    wandb = pytest.importorskip("wandb")
    logger = WandbLogger(offline=True)
    try:
        reports, folder = reports_of_a_halted_run(logger), Path(logger.experiment.dir)
    finally:
        wandb.finish()
        wandb.teardown()
    for name, report in reports.items():
        pages = [path.read_text() for path in folder.glob(f"media/html/nanguard_incident/{name}*")]
        assert any(f"<pre>{html.escape(report)}</pre>" in page for page in pages)
        assert not any(MARKUP in page for page in pages)


def test_mlflow_gets_each_report_as_an_artifact(tmp_path):
    pytest.importorskip("mlflow")
    logger = MLFlowLogger(tracking_uri=(tmp_path / "runs").as_uri())
    reports = reports_of_a_halted_run(logger)
    folder = Path(logger.experiment.download_artifacts(logger.run_id, "nanguard_incident"))
    assert {path.stem: path.read_text() for path in folder.iterdir()} == reports
    assert logger.experiment.get_run(logger.run_id).data.metrics["nanguard/faults"] == 4
