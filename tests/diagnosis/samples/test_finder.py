"""Who is named, and who is not."""

import math
import multiprocessing
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from lightning_nanguard.core.formats import incidents
from tests.helpers import Model, Sabotage, adam, assert_identical
from tests.samples import REPLAYS, Reader, Table, listed, named, report, shuffled, train


@pytest.mark.parametrize("kind", ["input", "forward", "backward"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_every_repeat_is_named_and_later_epochs_need_no_replay(kind, accumulate):
    failing, replays = list(range(3, 200, 17)), []
    count = LambdaCallback(on_train_epoch_end=lambda *args: replays.append(len(REPLAYS)))
    loader = shuffled(Table(200, dict.fromkeys(failing, kind)))
    keywords = {"max_fault_rate": 1, "patience": 99, "on_bad_samples": "skip_step"}
    guard = train(loader, count, guard=keywords, max_epochs=2, accumulate_grad_batches=accumulate)
    assert named(guard) == failing
    assert [line["count"] for line in listed()] == [2] * len(failing)
    if accumulate == 1:
        assert replays[1] - replays[0] < len(failing)  # The cause is confirmed now and then.


def test_the_report_and_the_files(caplog):
    guard = train(shuffled(Table(64, {41: "forward"})), max_epochs=3)
    assert "Samples dataset[41] (row_id 41, path '41.npy'). This one sample caused all 3 faults." in report(guard)
    assert "41.npy" in caplog.text
    (line,), (incident,) = listed(), guard.incidents
    assert (line["stage"], line["index"], line["ids"]) == ("train", 41, {"row_id": 41, "path": "41.npy"})
    assert (line["count"], line["first_step"]) == (3, incident.global_step)
    assert line["cause"].startswith("`log` in module `gate`")
    assert str(incidents.read(incident.path)) == str(incident)


def test_without_reproductions_no_id_is_written(tmp_path):
    guard = train(shuffled(Table(64, {41: "input"})), ModelCheckpoint(), guard={"save_reproductions": 0})
    assert (named(guard), listed()[0]["ids"]) == ([41], {})
    assert not any(b"41.npy" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_subsets_and_concatenations_are_resolved():
    joined = ConcatDataset([Table(20), Subset(Table(50, {47: "input"}), range(30, 50))])
    guard = train(shuffled(Subset(joined, list(range(39, 7, -1)))))
    assert named(guard) == [2]
    assert listed()[0]["origin"] == "Table[47] in part 1 of the ConcatDataset"
    assert "dataset[2] (Table[47] in part 1 of the ConcatDataset, row_id 47" in report(guard)


@pytest.mark.parametrize("kind", ["input", "forward"])
def test_a_collate_function_that_sorts(kind):
    def by_value(samples):
        return default_collate(sorted(samples, key=lambda sample: sample["y"].item()))

    failing = [3, 14, 30, 47, 61, 75]
    assert named(train(shuffled(Table(96, dict.fromkeys(failing, kind)), collate_fn=by_value))) == failing


class Graphs:
    def __init__(self, graphs):
        self.x = torch.cat(graphs)
        self.owner = torch.cat([torch.full((len(x),), index) for index, x in enumerate(graphs)])
        self.target = torch.zeros(len(graphs), 1)


class Pools(Model):
    def loss(self, batch):
        if isinstance(batch, Graphs):
            return batch.target.index_add(0, batch.owner, self.net(batch.x.log())).square().mean()
        return self.net(batch.data.log()).square().mean()


def packed(sequences):
    return pack_sequence(sequences, enforce_sorted=False)


@pytest.mark.parametrize("collate", [Graphs, packed])
@pytest.mark.parametrize("value", [math.nan, -1])
def test_a_node_is_no_sample(collate, value):
    graphs = [torch.rand(3 + index % 5, 4) + 1 for index in range(48)]
    graphs[21][1, 0] = value
    guard = train(
        DataLoader(graphs, 16, collate_fn=collate),
        model=Pools(adam),
        guard={"on_bad_samples": "replace", "save_reproductions": 0},
    )
    assert (named(guard), guard.incidents[0].cause.rows, guard.stats.skipped_steps) == ([21], (5,), 0)
    assert "Position 5 among the batch's 16 samples" in report(guard)
    assert "Rows" not in report(guard)


def test_masked_labels_are_innocent():
    class Masks(Reader):
        def loss(self, batch):
            return super().loss(batch | {"y": batch["y"].nan_to_num()})

    table = Table(128, dict.fromkeys(failing := list(range(0, 128, 9)), "input"))
    table.y[::2] = math.nan
    assert named(train(DataLoader(table, 8), model=Masks(), guard={"patience": 99})) == failing


class Unlucky(Table):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample | {self.field: sample[self.field] * (self.value if random.random() < 0.04 else 1)}


@pytest.mark.parametrize(("field", "value"), [("x", math.nan), ("gate", 0)])
def test_a_random_transform_gets_no_sample_named(field, value):
    random.seed(0)
    table = Unlucky(320)
    table.field, table.value = field, value
    guard = train(shuffled(table))
    assert guard.stats.faults > 5
    assert (named(guard), listed()) == ([], [])


def test_dropout_gets_no_sample_named():
    class Normalizes(Reader):
        def loss(self, batch):
            kept = torch.dropout(batch["x"], 0.45, True)
            return super().loss(batch | {"x": kept / kept.norm(dim=1, keepdim=True)})

    guard = train(shuffled(Table(320)), model=Normalizes())
    assert guard.stats.faults > 5
    assert named(guard) == []


@pytest.mark.parametrize("batch_size", [1, 8])
def test_broken_weights_and_a_bad_step_get_no_sample_named(batch_size):
    class BadStep(Reader):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) / (batch_idx != 2)

    guard = train(shuffled(Table(30 * batch_size), batch_size), Sabotage([6], 1e30), model=BadStep())
    assert (guard.stats.rollbacks, named(guard)) == (1, [])


def test_a_sample_that_has_been_in_a_healthy_step_is_innocent():
    class Drifts(Reader):
        def loss(self, batch):
            return super().loss(batch) + (self.threshold - batch["x"][:, 0]).log().mean()

    model, table = Drifts(), Table()
    model.threshold = 9
    tighten = LambdaCallback(on_train_epoch_end=lambda *args: setattr(model, "threshold", table.x[:, 0].max().item()))
    guard = train(shuffled(table), tighten, model=model, guard={"action": "halt"}, max_epochs=2)
    assert (guard.stats.faults, named(guard)) == (1, [])
    assert "has been in a healthy step" in report(guard)


def test_a_step_that_takes_only_full_batches():
    class Fixed(Reader):
        def loss(self, batch):
            return super().loss(batch | {"x": batch["x"].view(16, 4)})

    assert named(train(shuffled(Table(64, {9: "forward"}), 16), model=Fixed(dropout=0.1))) == [9]


def test_samples_of_other_batches_may_have_other_shapes():
    class Means(Model):
        def loss(self, batch):
            return self.net(batch.mean(1)).square().mean()

    clips = [torch.randn(2 + index // 8, 4) for index in range(32)]
    clips[19][0, 0] = math.nan
    guard = train(DataLoader(clips, 8), model=Means(), guard={"on_bad_samples": "replace"}, max_epochs=2)
    assert (named(guard), guard.stats.replaced_samples, guard.stats.skipped_steps) == ([19], 2, 0)


GLOBAL_RNG = np.random.default_rng(0)


class Noisy(Table):
    def __init__(self, *args):
        super().__init__(*args)
        self.generators = [torch.Generator().manual_seed(0), random.Random(0), np.random.RandomState(0)]

    def __getitem__(self, index):
        self.x[index] *= 1.5
        own = self.generators
        draws = [torch.rand((), generator=own[0]), own[1].random(), own[2].rand(), GLOBAL_RNG.random()]
        noise = sum([*draws, torch.rand(()), random.random(), np.random.rand()]) / 100
        return super().__getitem__(index) | {"x": self.x[index] + noise}


def test_fetching_again_leaves_every_rng_and_the_dataset_as_they_were():
    def run(diagnose):
        random.seed(0)
        np.random.seed(0)
        GLOBAL_RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
        model, table = Reader(dropout=0.1), Noisy(64, {5: "input", 30: "forward"})
        return (
            named(train(shuffled(table), model=model, guard={"diagnose": diagnose})),
            table.x.nan_to_num(),
            model.state_dict(),
        )

    with_diagnosis, without = run(True), run(False)
    assert (with_diagnosis[0], without[0]) == ([5, 30], [])
    assert_identical(with_diagnosis[1:], without[1:])


def test_workers_inherit_no_file_that_fetching_again_has_opened():
    class Opens(Table):
        def __getitem__(self, index):
            if not hasattr(self, "opened_by"):
                self.opened_by = os.getpid()
            assert self.opened_by == self.files.setdefault("first", os.getpid()) == os.getpid()
            return super().__getitem__(index)

    table = Opens(32, {5: "input"})
    table.files = {}
    assert named(train(shuffled(table, num_workers=1), max_epochs=2)) == [5]


class Counted(Table):
    def __getitem__(self, index):
        with open("fetches", "a") as file:
            file.write(".")
        return super().__getitem__(index)


@pytest.mark.parametrize("options", [{"diagnose": False}, {"diagnosis_timeout": 1e-9}])
def test_nothing_is_fetched_without_a_diagnosis_or_past_its_deadline(options):
    guard = train(shuffled(Counted(64, {5: "input"})), guard=options)
    assert (guard.stats.faults, named(guard), len(Path("fetches").read_text())) == (1, [], 64)


@pytest.mark.unguarded
def test_a_dataset_that_cannot_be_fetched_again_costs_one_warning():
    class InWorker(Table):
        def __getitem__(self, index):
            assert multiprocessing.current_process().daemon  # As a loader's own workers are.
            return super().__getitem__(index)

    with pytest.warns(UserWarning, match="could not fetch a sample again"):
        guard = train(shuffled(InWorker(64, {5: "input"}), num_workers=1), guard={"on_bad_samples": "replace"})
    assert (guard.stats.steps, guard.stats.skipped_steps, named(guard)) == (8, 0, [5])


def test_a_bug_with_padding_does_not_name_the_longest_sample():
    class Normalizes(Model):
        def training_step(self, batch, batch_idx):
            return self.net(batch / batch.norm(dim=-1, keepdim=True)).square().mean()

    data = [torch.randn(9 if index == 20 else 6, 4) for index in range(32)]
    loader = DataLoader(data, 8, collate_fn=lambda samples: pad_sequence(samples, batch_first=True))
    guard = train(loader, model=Normalizes())
    assert (guard.stats.faults, named(guard)) == (1, [])


def test_a_sample_that_is_drawn_twice_is_not_to_blame_for_a_distance_of_0():
    class Distances(Reader):
        def loss(self, batch):
            first, second = self.net(batch["x"])[torch.triu_indices(8, 8, 1)]
            return (first - second).square().sum(1).sqrt().mean()

    order = [*range(23), 20, *range(24, 32)]
    guard = train(DataLoader(Table(32), 8, sampler=order), model=Distances())
    assert (guard.stats.faults, named(guard)) == (1, [])


def test_a_sample_is_fetched_again_as_the_loaders_workers_fetch_it():
    class SetUp(Table):
        is_ready = False

        def __getitem__(self, index):
            assert self.is_ready
            return super().__getitem__(index)

    def set_up(worker):
        torch.utils.data.get_worker_info().dataset.is_ready = True

    data = shuffled(SetUp(64, {5: "input"}), num_workers=1, worker_init_fn=set_up)
    guard = train(data, guard={"on_bad_samples": "replace"})
    assert (guard.stats.skipped_steps, named(guard), data.dataset.is_ready) == (0, [5], False)
