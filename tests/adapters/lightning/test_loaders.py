"""Knowing each batch's samples, without changing what the user's loaders do."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torchmetrics import MeanSquaredError

from lightning_nanguard import NanGuardCallback
from tests.helpers import assert_identical, make_trainer
from tests.samples import Reader, Table, listed, named, shuffled, train

BAD = {5: "input", 41: "input"}


class Unsized:
    """A batch sampler without a length, which makes Lightning fetch ahead. It reuses its list."""

    def __iter__(self):
        batch = []
        for start in range(0, 64, 8):
            batch[:] = range(start + 7, start - 1, -1)
            yield batch


class AllAtOnce(Table):
    def __getitems__(self, indices):
        return {"x": self.x[indices], "y": self.y[indices], "gate": self.gate[indices], "row_id": torch.tensor(indices)}


class ByList(AllAtOnce):
    __getitem__ = AllAtOnce.__getitems__


def unchanged(batch):
    return batch


LOADERS = {
    "shuffled": lambda bad: DataLoader(Table(64, bad), 8, shuffle=True),
    "workers": lambda bad: shuffled(Table(64, bad), num_workers=2),
    "persistent workers": lambda bad: shuffled(Table(64, bad), num_workers=1, persistent_workers=True),
    "set_epoch": lambda bad: DataLoader(data := Table(64, bad), 8, sampler=DistributedSampler(data, 1, 0)),
    "unsized": lambda bad: DataLoader(Table(64, bad), batch_sampler=Unsized()),
    "__getitems__": lambda bad: shuffled(AllAtOnce(64, bad), collate_fn=unchanged),
    "batch_size=None": lambda bad: DataLoader(
        data := ByList(64, bad), None, sampler=BatchSampler(RandomSampler(data), 8, False)
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("on_bad_samples", ["skip_step", "replace"])
def test_the_bad_samples_are_named_and_the_rest_come_in_their_order(kind, on_bad_samples):
    options = {"max_epochs": 3, "limit_train_batches": 7}
    make_trainer(**options).fit(plain := Reader(), LOADERS[kind](None))
    guard = train(LOADERS[kind](BAD), model=(model := Reader()), guard={"on_bad_samples": on_bad_samples}, **options)
    assert named(guard) == [5, 41]
    if on_bad_samples == "skip_step":
        assert model.seen == plain.seen
        assert {line["index"]: line["count"] for line in listed()} == {
            index: sum(index in batch for batch in plain.seen) for index in BAD
        }
    else:
        taken = [batch for batch in model.seen if not set(batch) & set(BAD)]
        pairs = [pair for batches in zip(taken, plain.seen, strict=True) for pair in zip(*batches, strict=True)]
        assert all(mine == drawn or drawn in BAD for mine, drawn in pairs)
        assert guard.stats.replaced_samples == sum(drawn in BAD for _, drawn in pairs)


@pytest.mark.parametrize("on_bad_samples", ["skip_step", "replace"])
def test_a_healthy_run_and_its_loader_are_untouched(on_bad_samples):
    def copy_all(trainer, *args):
        assert (loader.batch_sampler, loader.sampler) == (before["batch_sampler"], before["sampler"])
        for twin in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            assert vars(twin).keys() == before.keys()

    make_trainer(max_epochs=2).fit(plain := Reader(dropout=0.1), LOADERS["shuffled"](None))
    loader, guard = LOADERS["shuffled"](None), {"on_bad_samples": on_bad_samples}
    before = vars(loader).copy()
    train(
        loader,
        LambdaCallback(on_train_batch_end=copy_all),
        model=(model := Reader(dropout=0.1)),
        guard=guard,
        max_epochs=2,
    )
    assert_identical(model.state_dict(), plain.state_dict())
    assert vars(loader) == before


def test_a_loader_is_left_as_it_was_after_an_exception():
    loader = shuffled(Table())
    before = vars(loader).copy()
    with pytest.raises(ZeroDivisionError):
        train(loader, LambdaCallback(on_train_batch_end=lambda *args: 1 / 0))
    assert vars(loader) == before


def test_persistent_workers_that_were_started_before_the_fit():
    loader = LOADERS["persistent workers"](BAD)
    next(iter(loader))
    assert named(train(loader)) == [5, 41]


def test_reloaded_loaders_and_old_iterators_are_freed():
    made, alive = [], []

    class Reloads(Reader):
        def train_dataloader(self):
            made.append(weakref.ref(loader := shuffled(Table(64, BAD))))
            return loader

        def on_train_epoch_end(self):
            gc.collect()
            alive.append(sum(each() is not None for each in made))

    guard = train(
        None, model=Reloads(), guard={"on_bad_samples": "skip_step"}, max_epochs=3, reload_dataloaders_every_n_epochs=1
    )
    assert alive == [1, 1, 1]
    assert [line["count"] for line in listed()] == [3, 3]
    assert named(guard) == [5, 41]


class Joins(Reader):
    def training_step(self, batch, batch_idx):
        return sum(self.loss(part) for part in batch.values() if part is not None)


@pytest.mark.parametrize("mode", ["min_size", "max_size", "max_size_cycle"])
@pytest.mark.parametrize("kind", ["input", "forward"])
def test_combined_loaders(mode, kind):
    loaders = {"long": DataLoader(Table(64, {9: kind}), 8), "short": DataLoader(Table(12, {2: kind, 5: kind}), 4)}
    guard = train(CombinedLoader(loaders, mode), model=Joins(), guard={"on_bad_samples": "replace"})
    assert sorted((line["loader"], line["index"]) for line in listed()) == [(0, 9), (1, 2), (1, 5)]
    assert guard.stats.skipped_steps == 0
    assert any("dataset[9] of loader 0" in str(each) for each in guard.incidents)


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_with_several_loaders(stage):
    guard = NanGuardCallback(dirpath="out", on_bad_samples="replace")
    loaders = [DataLoader(Table(24, {3: "input"}), 8), DataLoader(Table(64, {17: "forward"}), batch_sampler=Unsized())]
    for _ in range(2):
        getattr(make_trainer(guard), stage)(Reader(), loaders)
    found = [(line["stage"], line["loader"], line["index"], line["count"]) for line in listed()]
    if stage != "validate":  # It is never called again, so a finite sample cannot be tested.
        assert found == [(stage, 0, 3, 2)]
    else:
        assert found == [(stage, 0, 3, 2), (stage, 1, 17, 2)]
    assert [incident.samples for incident in guard.incidents] == [(3,), (17,) if stage == "validate" else ()]


def test_batches_of_one_sample():
    guard = NanGuardCallback()
    make_trainer(guard).validate(Reader(), DataLoader(Table(8, {0: "input", 4: "forward"})))
    assert named(guard) == [0, 4]


def test_validation_on_the_training_loader_is_never_swapped():
    loader, guard = DataLoader(Table(32, {5: "input"}), 8), NanGuardCallback(on_bad_samples="replace")
    make_trainer(guard, max_epochs=3).fit(Reader(), loader, loader)
    assert (guard.stats.faults, guard.stats.evaluation_faults, guard.stats.replaced_samples) == (1, 3, 3)


class Resumes:
    """A sampler whose place is part of its loader's state."""

    def __init__(self):
        self.start = 0

    def __len__(self):
        return 64

    def __iter__(self):
        start, self.start = self.start, 0
        return iter(range(63 - start, -1, -1))


class Stateful(DataLoader):
    def state_dict(self):
        return {"start": 24}

    def load_state_dict(self, state):
        self.sampler.start = state["start"]


def test_a_stateful_loader_resumes_in_mid_epoch():
    def make():
        return Stateful(Table(64, {60: "input", 5: "input"}), 8, sampler=Resumes())

    train(make(), saver := ModelCheckpoint(every_n_train_steps=3), max_steps=3)
    guard = train(make(), model=(model := Reader()), ckpt_path=saver.best_model_path)
    assert model.seen[0][0] == 39
    assert guard.incidents[0].samples == (60, 5)


class Stream(IterableDataset):
    def __init__(self, table):
        self.table = table

    def __iter__(self):
        return (self.table[index] for index in range(len(self.table)))


@pytest.mark.parametrize("kind", ["input", "backward"])
@pytest.mark.parametrize("order", ["iterable", "in_order=False"])
def test_without_an_order_only_ids_are_named(order, kind):
    table = Table(64, {5: kind, 41: kind})
    loader = DataLoader(Stream(table), 8) if order == "iterable" else shuffled(table, num_workers=1, in_order=False)
    guard = train(loader, guard={"on_bad_samples": "replace"})
    assert named(guard) == []
    found = sorted((line["ids"]["row_id"], line["ids"]["path"], line["index"]) for line in listed())
    assert found == [(5, "5.npy", None), (41, "41.npy", None)]
    assert (guard.stats.replaced_samples, guard.stats.skipped_steps) == (2, 0)


def test_a_loader_that_changes_its_batches_names_nobody():
    class Reverses(DataLoader):
        def __iter__(self):
            return (
                {key: value[::-1] if key == "path" else value.flip(0) for key, value in batch.items()}
                for batch in super().__iter__()
            )

    guard = train(Reverses(Table(64, BAD), 8))
    assert (guard.stats.faults, named(guard)) == (2, [])


@pytest.mark.parametrize("kind", ["input", "forward"])
def test_a_sample_that_spoils_a_logged_metric_is_named(kind):
    class Scores(Reader):
        def __init__(self):
            super().__init__()
            self.error = MeanSquaredError()

        def validation_step(self, batch, batch_idx):
            self.error.update(self.gate(self.net(batch["x"]), batch["gate"]) * 0, batch["y"])
            self.log("error", self.error, batch_size=8)

    make_trainer(guard := NanGuardCallback()).validate(Scores(), DataLoader(Table(32, {21: kind}), 8))
    assert named(guard) == [21]
