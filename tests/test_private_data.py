"""What is written where, and what a diagnosis must leave alone."""

import json
import os
import queue
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.data import DataLoader

from lightning_nanguard import NanGuardCallback, is_replaying, replay
from lightning_nanguard.core.formats import events
from tests.helpers import ROOT, Model, fit, guarded, halted, make_batches, make_trainer, one_line
from tests.samples import Reader, Table, listed, named, train

RECORDS = ("nanguard/tab/", "nanguard/summary/")
TEXTS = {"patient_name": "Jane_Roe", "email": "jane@clinic.example", "note": "确诊糖尿病", "api_key": "hunter2"}


class Records(Table):
    def __getitem__(self, index):
        return super().__getitem__(index) | TEXTS | {"path": f"scan-{index}.npy"}


def with_settings(samples):
    return torch.utils.data.default_collate(samples) | {"settings": SimpleNamespace(key="swordfish")}


def holding(text, folder="."):
    """The names of the files that hold it, the tab's compressed records included."""

    def contents(path):
        if not path.name.startswith("events."):
            return path.read_bytes()
        values = [value for event in LegacyEventFileLoader(str(path)).Load() for value in event.summary.value]
        records = [events.decode(each.tensor.string_val[0]) for each in values if each.tag.startswith(RECORDS)]
        return path.read_bytes() + repr([record.header for record in records]).encode()

    return {path.name for path in Path(folder).rglob("*") if path.is_file() and text.encode() in contents(path)}


def records(faults):
    return DataLoader(Records(32, faults), 8, collate_fn=with_settings)


def test_an_id_goes_only_to_the_incidents_folder_and_other_text_nowhere():
    guard = train(records({20: "input"}), ModelCheckpoint("saved"), logger=TensorBoardLogger("logs"))
    assert holding("scan-20.npy") == {"incident.json", "report.md", "bad_samples.jsonl"}
    assert [text for text in (*TEXTS.values(), "swordfish") if holding(text)] == []
    assert "scan-20.npy" in str(guard.incidents[0])
    assert holding("dataset[20]", "logs")
    assert replay(guard.incidents[0].path, Reader()).phase == "input"


def test_a_samples_values_and_an_exceptions_message_stay_out_of_logs_and_checkpoints():
    class Checks(Reader):
        def loss(self, batch):
            if (loss := super().loss(batch)).isnan():
                raise ValueError(f"bad record of {batch['patient_name'][0]}")
            return loss

    (data := Records(32)).gate[20, 0] = -1234
    train(DataLoader(data, 8), ModelCheckpoint("saved"), model=Checks(), logger=TensorBoardLogger("logs"))
    assert holding("Jane_Roe") == holding("-1,234") == {"incident.json", "report.md"}


@pytest.mark.unguarded
def test_so_does_the_message_of_an_exception_that_ends_a_replay_or_the_run():
    class Raises(Reader):
        def loss(self, batch):
            if is_replaying() or self.global_step == 3:
                raise KeyError(batch["patient_name"][0])
            return super().loss(batch)

    with pytest.raises(KeyError):
        train(records({20: "forward"}), model=Raises(), logger=TensorBoardLogger("logs"))
    assert holding("Jane_Roe") == {"incident.json", "report.md"}
    assert holding("KeyError at test_private_data.py", "logs")


def test_a_resumed_run_keeps_the_ids_in_its_files():
    train(records({20: "input"}), saver := ModelCheckpoint("saved"))
    guard = train(records({20: "input"}), ckpt_path=saver.best_model_path, max_epochs=2)
    assert (listed()[0]["ids"]["path"], listed()[0]["count"]) == ("scan-20.npy", 2)
    assert "scan-20.npy" in Path(guard.incidents[0].path, "report.md").read_text()


def test_text_in_the_state_of_an_earlier_release_is_not_written_on():
    state, guard = torch.load(ROOT / "tests/formats/v2/state.pt", weights_only=True), NanGuardCallback()
    state["bad_samples"][0]["ids"] = {"name": "Jane_Roe"}
    state["incidents"][0]["blame"]["shown"] = ["dataset[2] (name 'Jane_Roe')"]
    guard.load_state_dict(state)
    assert "Jane_Roe" in str(guard.incidents[0])
    assert "Jane_Roe" not in json.dumps(guard.state_dict())


def weights_in(folder):
    return sorted(path.suffix for path in Path(folder).rglob("*") if path.suffix in (".pt", ".ckpt"))


BROKEN = make_batches(70, dict.fromkeys(range(9, 70), "input"))


@pytest.mark.parametrize("savers", [[], [ModelCheckpoint("saved", save_top_k=0)]], ids=["none", "one that saves none"])
def test_a_trainer_that_saves_no_weights_gets_none_saved(savers):
    assert (halted(Model(), BROKEN, *savers).checkpoint_path, weights_in(".")) == (None, [])


def test_weights_go_where_the_checkpoints_go():
    halted(Model(), BROKEN, ModelCheckpoint("private"), logger=TensorBoardLogger("shared"))
    assert (weights_in("private"), weights_in("shared")) == ([".ckpt", ".pt"], [])
    assert replay(next(Path("private").rglob("*.pt")), Model()).phase == "input"


def test_a_loss_that_does_no_harm_saves_no_reproduction():
    class Empty(Model):
        def loss(self, batch):
            return super().loss(batch) + batch[0][:0].mean()

    guarded(Empty(), make_batches(3), ModelCheckpoint("saved"))
    assert weights_in(".") == [".ckpt"]


def test_a_step_that_needs_its_text_is_saved_only_on_request():
    class Parses(Reader):
        def loss(self, batch):
            return super().loss(batch) * float(batch["path"][0][5])

    train(records({20: "input"}), ModelCheckpoint("saved"), model=Parses())
    assert weights_in(".") == [".ckpt"]
    guard = train(records({20: "input"}), model=Parses(), guard={"save_reproductions": 1})
    assert replay(guard.incidents[0].path, Parses()).phase == "input"


# Side effects


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_a_results_file_gets_each_row_once(stage):
    class Writes(Reader):
        def test_step(self, batch, batch_idx):
            with open("results.csv", "a") as file:
                file.writelines(f"{row}\n" for row in batch["row_id"])
            return self.loss(batch)

        predict_step = test_step

    trainer = make_trainer(guard := NanGuardCallback())
    getattr(trainer, stage)(Writes(), DataLoader(Table(32, {4: "input", 20: "forward"}), 8))
    assert len(Path("results.csv").read_text().splitlines()) == 32
    assert [(each.cause.phase, each.samples) for each in guard.incidents] == [("input", (4,)), ("unknown", ())]
    assert "scan" in guard.incidents[1].cause.advice


@pytest.mark.parametrize("source", ["iterator", "queue"])
def test_a_module_that_holds_a_source_of_items_is_not_replayed(source):
    class Draws(Model):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (self.more.get_nowait() if source == "queue" else next(self.more))

    model = Draws()
    model.more = queue.Queue() if source == "queue" else iter([1] * 9)
    for _ in range(9 * (source == "queue")):
        model.more.put(1)
    trainer = fit(model, make_batches(9, {4: "input"}), guard := NanGuardCallback())
    assert (trainer.global_step, guard.stats.skipped_steps) == (9, 1)
    assert "would take items from `more`" in one_line(guard.incidents[0])


def test_a_replay_writes_nothing_into_the_log_folder_or_beside_it():
    class Dumps(Model):
        def training_step(self, batch, batch_idx):
            with open(f"{self.logger.log_dir}/batches.txt", "a") as file:
                print(batch_idx, file=file)
            return self.loss(batch)

    guard = guarded(Dumps(), make_batches(3, {1: "forward"}), logger=TensorBoardLogger("logs"))
    assert (os.listdir(), guard.incidents[0].cause.op) == (["logs"], "log")
    assert next(Path("logs").rglob("batches.txt")).read_text().split() == ["0", "1", "2"]


class Fetching(Table):
    """Each way of fetching that a second fetch in the same process would spoil."""

    def __init__(self, how):
        super().__init__(64, {20: "input"})
        self.how, self.file, self.order = how, None, iter(range(10**6))
        Path("order").write_bytes(bytes(range(64)) * 3)

    def __getitem__(self, index):
        if self.how == "scales in place":
            self.x[index] /= 2
        elif self.how == "reads on":
            index = next(self.order) % 64
        else:
            self.file = self.file or open("order", "rb", buffering=0)  # noqa: SIM115
            index = self.file.read(1)[0]
        return super().__getitem__(index) | {"x": self.x[index].clone()}


@pytest.mark.parametrize(
    ("how", "workers"), [("scales in place", 0), ("reads on", 0), ("reads a file", 0), ("reads a file", 1)]
)
def test_the_run_gets_the_data_that_it_would_without_the_guard(how, workers):
    def batches(*callbacks):
        seen, model = [], Reader()
        model.on_train_batch_start = lambda batch, batch_idx: seen.append(batch["x"])
        make_trainer(*callbacks, max_epochs=2).fit(model, DataLoader(Fetching(how), 8, num_workers=workers))
        return seen

    torch.testing.assert_close(batches(NanGuardCallback()), batches(), equal_nan=True)


@pytest.mark.unguarded
def test_a_dataset_that_a_forked_process_cannot_use_has_its_rows_named_and_replaced():
    class Connected(Table):
        def __getitem__(self, index):
            os.write(sending, b".")
            if not os.read(receiving, 1):
                raise ConnectionError
            return super().__getitem__(index)

    receiving, sending = os.pipe()
    guard = train(DataLoader(Connected(32, {20: "forward"}), 8), guard={"on_bad_samples": "replace"})
    assert (named(guard), guard.stats.replaced_samples) == ([20], 1)


def test_no_process_is_left_behind():
    before = psutil.Process().children()
    train(DataLoader(Table(64, dict.fromkeys(range(0, 64, 9), "input")), 8), max_epochs=2)
    assert set(psutil.Process().children()) <= set(before)


def test_a_remote_log_folder_is_not_flushed_in_the_step(monkeypatch):
    def flushes(*callbacks):
        logger, calls = TensorBoardLogger("memory://remote"), []
        monkeypatch.setattr(logger.experiment, "flush", lambda: calls.append(None))
        fit(Model(), make_batches(9, {2: "input", 4: "input", 6: "input"}), *callbacks, logger=logger)
        return len(calls)

    assert flushes(NanGuardCallback()) == flushes() + 1  # At the end.
