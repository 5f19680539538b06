"""The guard never kills a run by accident, and what it keeps stays bounded."""

import errno
import gc
import json
import os
import signal
import subprocess
import sys
import types
import warnings
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from lightning_nanguard.cli import main
from lightning_nanguard.core import history
from lightning_nanguard.core.formats import incidents
from lightning_nanguard.reporting import timeline
from tests.helpers import (
    ROOT,
    Gate,
    Model,
    assert_identical,
    fit,
    guarded,
    make_batches,
    ours,
    read_scalars,
    training_state,
    without,
)


class FailingDisk(LocalFileSystem):
    """`failing://` is the local disk, on which a write stops halfway with `error` while that is set."""

    protocol = "failing"
    error = None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("failing://"))

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)

        def write(data):
            file.f.write(bytes(data)[: len(data) // 2])
            raise OSError(self.error, os.strerror(self.error))

        if "w" in mode and self.error:
            file.write = write
        return file


fsspec.register_implementation("failing", FailingDisk, clobber=True)


def files_under(folder):
    return sorted(path.name for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EROFS])
@pytest.mark.unguarded
def test_a_disk_that_takes_nothing_costs_one_warning(error, monkeypatch, recwarn, caplog):
    monkeypatch.setattr(FailingDisk, "error", error)
    faults = {1: "input", 3: "forward"}
    made, guard = make_batches(6, faults), NanGuardCallback(dirpath=f"failing://{Path.cwd()}/out")
    assert_identical(training_state(fit(Model(), made, guard)), training_state(fit(Model(), without(made, faults))))
    assert [(incident.cause.phase, incident.path) for incident in guard.incidents] == [
        ("input", None),
        ("forward", None),
    ]
    assert str(guard.incidents[1]) in caplog.messages
    assert sum("could not write" in text for text in ours(recwarn)) == 1
    assert not files_under(".")


@pytest.mark.unguarded
def test_a_disk_that_fills_up_keeps_what_it_had_and_the_halt_names_the_last_checkpoint(monkeypatch):
    fill = LambdaCallback(
        on_train_batch_start=lambda *args: args[-1] == 4 and monkeypatch.setattr(FailingDisk, "error", errno.ENOSPC)
    )
    guard = NanGuardCallback(dirpath=f"failing://{Path.cwd()}/out", action="halt", patience=2)
    saver, made = (
        ModelCheckpoint(f"failing://{Path.cwd()}/saved", every_n_train_steps=2),
        make_batches(8, dict.fromkeys([1, 4, 5], "forward")),
    )
    with pytest.raises(TrainingHaltedError) as raised:
        fit(Model(), made, guard, fill, saver)
    assert raised.value.checkpoint_path == saver.best_model_path
    assert files_under("out") == ["bad_samples.jsonl", "incident.json", "report.md"]
    assert incidents.read(guard.incidents[0].path).count == 1


KILLED = """
import os, resource, signal, sys
from tests import helpers

def limit_file_size(trainer, module, batch, batch_idx):
    if batch_idx == 3:  # From here on, the kernel kills the process in the middle of any longer write.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))

made = helpers.make_batches(6, {1: "forward", 4: sys.argv[1]})
limiter = helpers.pl.callbacks.LambdaCallback(on_train_batch_start=limit_file_size)
helpers.guarded(helpers.Model(), made, limiter, guard={"dirpath": "out"})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on file size")
@pytest.mark.parametrize("second_fault", ["forward", "input"], ids=["while updating", "while creating"])
def test_a_kill_in_the_middle_of_a_write_loses_nothing(second_fault, capsys):
    command = [sys.executable, "-c", KILLED, second_fault]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
    assert result.returncode == -signal.SIGXFSZ
    (folder,) = Path("out").glob("incident-*")
    assert json.loads((folder / "incident.json").read_text())["incident"]["count"] == 1
    assert (folder / "report.md").read_text().endswith("```\n")
    assert main(["report", "out"]) == 0
    assert capsys.readouterr().out.count("NanGuard:") == 1


@pytest.mark.unguarded
def test_a_logger_or_an_alert_that_raises_costs_one_warning_each(recwarn):
    class Broken(CSVLogger):
        def log_metrics(self, metrics, step=None):
            raise ConnectionError("the server is down")

    class Alerting(NanGuardCallback):
        def on_incident(self, trainer, incident):
            raise TimeoutError

    board, made = TensorBoardLogger("board"), make_batches(6, {1: "input", 3: "forward"})
    assert fit(Model(), made, Alerting(), logger=[Broken("table"), board], log_every_n_steps=1).global_step == 6
    assert read_scalars(board.log_dir)["nanguard/faults"][5] == 2
    assert [sum(part in text for text in ours(recwarn)) for part in ("log to Broken", "on_incident")] == [1, 1]


def test_warnings_turned_into_errors_do_not_end_the_run(caplog):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "NanGuard")
        assert guarded(Model(), make_batches(3, {1: "input"})).stats.steps == 3
    assert "1 fault" in caplog.messages[-1]


def test_only_the_first_and_the_latest_incidents_are_kept(monkeypatch):
    monkeypatch.setattr(history, "_KEEP_LATEST", 5)

    class EverNew(Model):
        def training_step(self, batch, batch_idx):
            moved = Gate.forward.__code__.replace(co_firstlineno=batch_idx + 1)  # Every fault is on a new line.
            return types.FunctionType(moved, globals())(None, self.net(batch[0]), batch[2]).mean()

    guard = guarded(EverNew(), make_batches(2, {1: "forward"}) * 20, guard={"max_fault_rate": 1, "dirpath": "out"})
    assert [incident.total_batch_idx for incident in guard.incidents] == [*range(1, 20, 2), *range(31, 40, 2)]
    assert sorted(map(str, Path("out").glob("incident-*"))) == [incident.path for incident in guard.incidents]


def test_nothing_is_kept_for_each_bad_batch(monkeypatch):
    def measure(trainer, *args):
        if trainer.global_step in (512, 1536):
            gc.collect()
            objects.append(len(gc.get_objects()))

    monkeypatch.setattr(timeline, "_FLUSH_SECONDS", 0)  # Or what waits to be written would depend on the clock.
    objects, guard = [], NanGuardCallback(dirpath="out")
    made = make_batches(30, {7: "input", 15: "forward", 25: "backward"})
    fit(
        Model(),
        made,
        guard,
        LambdaCallback(on_train_batch_end=measure),
        logger=TensorBoardLogger("logs"),
        max_epochs=52,
    )
    assert guard.stats.faults == 3 * 52
    assert len(list(Path("out").glob("incident-*"))) == 3
    assert objects[1] - objects[0] < 1024 / 10
