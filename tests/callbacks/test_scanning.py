"""`scan`, and `NANGUARD=scan`."""

import json
import math
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nanguard import NanGuardCallback, scan
from tests.helpers import Manual, Model, amp, assert_identical, fit, make_batches, make_trainer

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def table(**bad):
    """120 samples. `bad` maps a kind of fault to its indices."""
    x, y, gate = map(torch.cat, zip(*make_batches(20), strict=True))
    x[bad.get("input", []), 1] = math.nan
    gate[bad.get("forward", []), 0] = gate[bad.get("backward", []), 1] = 0
    return TensorDataset(x, y, gate)


def by_phase(incidents):
    return {each.cause.phase: sorted(each.samples) for each in incidents}


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize("options", [dict, lambda: {"plugins": [amp(2.0**16)]}, lambda: {"accumulate_grad_batches": 3}])
def test_every_bad_sample_is_named_under_its_cause_and_the_model_is_as_it_was(kind, options, caplog):
    if kind is Manual and "accumulate_grad_batches" in options():
        pytest.skip("Lightning refuses that")
    bad, model = {"input": [0, 3, 77], "forward": [4, 119], "backward": [5, 50]}, kind(batch_norm=True).eval()
    found = scan(model, DataLoader(table(**bad), 12), **QUIET, **options())
    assert by_phase(found) == bad
    assert_identical(model.state_dict(), kind(batch_norm=True).state_dict())
    assert not model.training
    assert all(weight.grad is None for weight in model.parameters())
    assert "and found 3 causes" in caplog.text
    assert "Training goes on" not in caplog.text
    (listed,) = Path().rglob("bad_samples.jsonl")
    assert len(listed.read_text().splitlines()) == 7
    assert not list(Path().rglob("*.ckpt"))


def test_clean_data_from_a_datamodule_gives_nothing():
    assert scan(Model(), pl.LightningDataModule.from_datasets(table(), table(input=[1]), batch_size=8), **QUIET) == []


def test_a_checkpoints_weights_and_step_are_used_and_then_taken_out_again():
    class Late(Model):
        def loss(self, batch):
            seen.append((self.global_step, self.current_epoch, self.net[0].bias.sum().item()))
            return super().loss(batch)

    seen, trained = [], Model()
    fit(trained, make_batches(5), max_epochs=2).save_checkpoint("last.ckpt")
    model = Late()
    assert scan(model, DataLoader(table(), 12), ckpt_path=Path("last.ckpt"), **QUIET) == []
    assert seen == [(10 + step, 2, trained.net[0].bias.sum().item()) for step in range(10)]
    assert_identical(model.state_dict(), Model().state_dict())


def test_a_checkpoint_that_is_not_finite_is_the_finding():
    torch.save(Model().state_dict() | {"net.0.bias": torch.full((8,), math.nan)}, "weights.pt")
    (incident,) = scan(Model(), DataLoader(table(), 12), ckpt_path="weights.pt", **QUIET)
    assert (incident.cause.phase, incident.parameters) == ("state", ("net.0.bias",))


def test_a_sample_has_its_owners_name_behind_a_split_and_its_column():
    split = Subset(table(input=[33]), range(119, -1, -1))
    (incident,) = scan(Model(), DataLoader(split, 12), sample_id=lambda data, row: f"{row} of {len(data)}", **QUIET)
    assert "dataset[86] (TensorDataset[33], name '33 of 120')" in str(incident)
    assert "`batch[0]` holds NaN in column 1" in str(incident)
    listed = json.loads(Path(incident.path).with_name("bad_samples.jsonl").read_text())
    assert listed["ids"] == {"name": "33 of 120"}
    assert "column 1" in listed["cause"]


def test_two_spawned_ranks_share_the_data():
    bad = {"input": [2, 7], "backward": [40, 91]}
    found = scan(Model(), DataLoader(table(**bad), 6), devices=2, strategy="ddp_spawn", **QUIET)
    assert by_phase(found) == bad


@pytest.mark.parametrize(("bad", "code"), [([], 0), ([1, 118], 1)])
def test_the_variable_scans_a_whole_epoch_of_a_resumed_script_and_exits(bad, code, monkeypatch, caplog):
    def script(**options):
        savers = [ModelCheckpoint("saved", save_last=True, every_n_train_steps=1), NanGuardCallback()]
        trainer = make_trainer(*savers, *options.pop("callbacks", ()), max_steps=4, logger=True)
        trainer.fit(Model(), DataLoader(table(input=bad), 12), **options)

    script()
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    monkeypatch.setenv("NANGUARD", "scan")
    with pytest.raises(SystemExit) as ended:
        script(ckpt_path="saved/last.ckpt", callbacks=[EarlyStopping("val_loss")])
    assert ended.value.code == code
    assert f"scanned 120 samples in 10 steps, and found {code} cause" in caplog.text
    assert {path: path.read_bytes() for path in before} == before
    assert set(Path().rglob("*.ckpt")) <= before.keys()
    assert len(list(Path().rglob("lightning_logs/version_*"))) == 1


def test_it_looks_like_the_users_own_fit_and_writes_none_of_its_files():
    class Curious(Model):
        def training_step(self, batch, batch_idx):
            self.logger.experiment.add_histogram("targets", batch[1])
            Path(self.logger.log_dir, "note.txt").write_text(self.trainer.checkpoint_callback.dirpath)
            return self.loss(batch) * torch.tensor(1 - self.global_step / self.trainer.max_steps).rsqrt()

        def validation_step(self, batch):
            self.log("val_loss", self.loss(batch))

        def on_train_epoch_end(self):
            scores.append(self.trainer.callback_metrics["val_loss"])

        def configure_callbacks(self):
            return [LearningRateMonitor(), ModelCheckpoint("saved", save_last=True)]

    scores, data = [], pl.LightningDataModule.from_datasets(table(input=[119]), table(), batch_size=8)
    found = scan(torch.compile(Curious(), backend="eager"), data, max_steps=4, **QUIET)
    assert (by_phase(found), len(scores)) == ({"input": [119]}, 1)
    assert [path.name for path in Path().iterdir()] == ["nanguard_runs"]


def test_an_averaged_run_is_scanned_with_its_trained_weights():
    spoiled = Model().state_dict() | {"net.0.bias": torch.full((8,), math.nan)}
    torch.save({"state_dict": spoiled, "current_model_state": Model().state_dict()}, "ema.ckpt")
    assert scan(Model(), DataLoader(table(), 12), ckpt_path="ema.ckpt", **QUIET) == []
