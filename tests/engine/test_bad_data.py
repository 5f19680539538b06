"""`on_bad_samples="replace"`. Where all good samples are alike, the run must equal one on clean data."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_nanguard import NanGuardCallback, TrainingHaltedError
from tests.helpers import Manual, adam, assert_identical, decaying, make_trainer, training_state
from tests.samples import Reader, Table, named, report, shuffled, train

REPLACE = {"on_bad_samples": "replace"}
FAULTS = {2: "input", 9: "forward", 12: "forward", 20: "backward", 33: "input", 58: "backward"}


class Logs(Reader):
    def __init__(self):
        super().__init__(optimizer=adam, scheduler=decaying, batch_norm=True, dropout=0.2)
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.3), *self.net)
        self.mean = MeanMetric(nan_strategy=9.0)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean.update(loss.detach())
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch["x"]))
        return loss


class ManualLogs(Logs):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()
        return loss.detach()


class Raises(Logs):
    def loss(self, batch):
        if not (loss := super().loss(batch)).isfinite():
            raise ValueError("the loss is not finite")
        return loss


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Logs, {}),
        (Logs, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}),
        (Logs, {"precision": "16-mixed", "accumulate_grad_batches": 2}),
        (Logs, {"precision": "64-true"}),
        (ManualLogs, {}),
        (Raises, {}),
    ],
)
def test_the_first_try_leaves_no_trace(kind, options):
    def run(faults, *callbacks):
        losses = []
        note = LambdaCallback(on_train_batch_end=lambda trainer, module, outputs, *args: losses.append(outputs["loss"]))
        averages = [pl.callbacks.WeightAveraging()] if hasattr(pl.callbacks, "WeightAveraging") else []
        trainer = make_trainer(*callbacks, note, *averages, max_epochs=2, **options)
        trainer.fit(model := kind(), DataLoader(Table(60, faults, alike=True), 8))
        logged = [trainer.callback_metrics["loss"], model.mean.compute(), losses[7]]
        return training_state(trainer), logged, trainer.global_step, torch.get_rng_state()

    guard = NanGuardCallback(**REPLACE)
    faults = {index: "input" if "16" in options.get("precision", "") else each for index, each in FAULTS.items()}
    assert_identical(run(faults, guard), run({}))
    assert named(guard) == list(FAULTS)
    assert (guard.stats.replaced_samples, guard.stats.skipped_steps) == (12, 0)


def test_the_other_samples_count_and_the_stand_in_is_one_that_was_trained_on(caplog):
    model, loader = Reader(), DataLoader(Table(64, {19: "forward"}), 8, sampler=range(32))
    guard = train(loader, model=model, guard=REPLACE, max_epochs=3)
    assert "stood in for 3 of the 96 that were drawn (3.1%)" in caplog.messages[-1]
    assert model.seen[2:5] == [[*range(16, 24)], [16, 17, 18, 8, 20, 21, 22, 23], [*range(24, 32)]]
    assert sum(19 in batch for batch in model.seen) == 1
    assert (guard.stats.steps, guard.stats.faults) == (12, 1)
    assert "Put good samples in place of the bad ones" in report(guard)


def test_where_no_sample_is_to_blame_it_skips():
    class BadStep(Reader):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (batch_idx != 2)

    guard = train(shuffled(Table()), model=BadStep(), guard=REPLACE)
    assert (guard.stats.skipped_steps, guard.stats.replaced_samples) == (1, 0)


def test_too_many_replaced_samples_halt():
    loader = DataLoader(Table(64, dict.fromkeys(range(0, 64, 4), "input")), 8)
    with pytest.raises(TrainingHaltedError, match=r"25% of the samples in the\s+last 17 steps") as halt:
        train(loader, guard=REPLACE | {"max_fault_rate": 0.2, "fault_window": 20}, max_epochs=5)
    assert (halt.value.incident.cause.phase, len(halt.value.incident.samples)) == ("input", 16)
    assert halt.value.checkpoint_path is not None


def test_a_batch_that_a_hook_edits_is_swapped_only_ahead_of_the_hook():
    doubles = LambdaCallback(on_train_batch_start=lambda trainer, module, batch, index: batch["x"].mul_(2))
    guard = train(shuffled(Table(64, {5: "input"})), doubles, guard=REPLACE, max_epochs=3)
    assert (guard.stats.skipped_steps, guard.stats.replaced_samples) == (1, 2)


def test_a_step_that_one_optimizer_has_taken_is_not_taken_again():
    class SecondFails(Manual):
        def loss(self, batch):
            return self.net(torch.ones(8, 4)).square().mean()

    table = Table(64, {13: "input"})
    loader = DataLoader(torch.utils.data.TensorDataset(table.x, table.y), 8)
    guard = train(loader, model=SecondFails(), guard=REPLACE, max_epochs=2)
    assert (named(guard), guard.stats.skipped_steps, guard.stats.replaced_samples) == ([13], 1, 1)


@pytest.mark.parametrize("keywords", [{"diagnose": False}, {"action": "warn"}])
def test_keywords_that_rule_it_out_get_a_warning(keywords):
    with pytest.warns(UserWarning, match='`on_bad_samples="replace"` does nothing'):
        guard = train(shuffled(Table(64, {5: "input"})), guard=REPLACE | keywords)
    assert guard.stats.replaced_samples == 0


class Shard(Table):
    """Each epoch's has the same size and other bad samples, and a random transform."""

    def __init__(self, epoch):
        super().__init__(64, {8 + epoch: "input"})

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {"x": sample["x"] + 0.01 * torch.randn(4)}


@pytest.mark.parametrize(("shards", "faults"), [([0, 1, 2], 3), ([0, 0, 0], 1)])
def test_a_sample_that_a_transform_changes_is_swapped_out_only_while_it_is_bad(shards, faults):
    class Reloads(Reader):
        def train_dataloader(self):
            return DataLoader(Shard(shards[self.current_epoch]), 8)

    guard = train(None, model=Reloads(), guard=REPLACE, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    assert (guard.stats.faults, guard.stats.replaced_samples) == (faults, 3)


class Sequences(Reader):
    def training_step(self, batch, batch_idx):
        return self.net(batch).square().mean()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_cannot_pad_gets_a_sample_of_its_own_shape(workers):
    data = [torch.randn(3 + index // 8, 4) for index in range(32)]
    data[10][0, 0] = math.nan
    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    guard = train(DataLoader(data, 8, num_workers=workers), model=Sequences(), guard=REPLACE, **options)
    assert (guard.stats.faults, guard.stats.skipped_steps, guard.stats.replaced_samples) == (1, 0, 3)


def test_the_end_of_a_batch_gets_the_batch_that_its_outputs_belong_to():
    class Returns(Reader):
        def training_step(self, batch, batch_idx):
            return {"loss": self.loss(batch), "rows": batch["row_id"]}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            matches.append(torch.equal(outputs["rows"], batch["row_id"]))

    matches = []
    callback = LambdaCallback(on_train_batch_end=lambda trainer, module, *given: module.on_train_batch_end(*given))
    guard = train(DataLoader(Table(32, {9: "input"}), 8), callback, model=Returns(), guard=REPLACE)
    assert guard.stats.replaced_samples == 1
    assert matches == [True] * 8


def test_a_step_that_refuses_another_sample_is_skipped_in_every_epoch():
    class Pairs(Reader):
        def loss(self, batch):
            assert torch.equal(batch["row_id"][::2] + 1, batch["row_id"][1::2])
            return super().loss(batch)

    guard = train(DataLoader(Table(32, {9: "input"}), 8), model=Pairs(), guard=REPLACE, max_epochs=3)
    assert (named(guard), guard.stats.skipped_steps, guard.stats.replaced_samples) == ([9], 3, 0)


@pytest.mark.parametrize("is_mended", [False, True])
def test_after_a_resume_a_bad_sample_gets_a_new_chance(is_mended):
    class Mended(Reader):
        def loss(self, batch):
            return super().loss(batch | {"gate": batch["gate"].clamp(min=0.5)})

    table = Table(32, {5: "forward"})
    train(shuffled(table), saver := ModelCheckpoint(), guard=REPLACE)
    model = Mended() if is_mended else Reader()
    guard = train(shuffled(table), model=model, guard=REPLACE, ckpt_path=saver.best_model_path, max_epochs=4)
    assert sum(5 in batch for batch in model.seen) == (3 if is_mended else 1)
    assert (guard.stats.faults, guard.stats.replaced_samples) == ((1, 1) if is_mended else (2, 4))
