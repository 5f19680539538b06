"""Following a non-finite value into the dataset, the collate function and the hooks."""

import math

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from tests.helpers import Model, line_of
from tests.samples import Reader, Table, listed, named, report, shuffled, train

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class InTorch(Table):
    def __getitem__(self, index):
        x = self.x[index]
        x = x + x.mul(0).log().clamp(min=-1)  # An Inf that does no harm.
        x = (x + 1) / (x + 1).abs().max()  # culprit
        return super().__getitem__(index) | {"x": 2 * x}


class InNumpy(Table):
    def __getitem__(self, index):
        x = self.x[index].numpy()
        x = np.where(x > 9, np.log(x - 9), x)  # A NaN that does no harm.
        x = x / np.abs(x).max()  # culprit
        return super().__getitem__(index) | {"x": 2 * torch.from_numpy(x)}


@pytest.mark.parametrize(("kind", "op"), [(InTorch, "div"), (InNumpy, "numpy.divide")])
def test_the_line_in_the_dataset(kind, op):
    table = kind(64, {60: "input"})
    table.x[9] = 0
    guard = train(DataLoader(table, 8))
    cause = guard.incidents[0].cause
    assert (cause.phase, cause.op, cause.file, cause.line) == ("input", op, __file__, line_of("culprit", kind))
    assert "# culprit" in report(guard)
    made, stored = listed()
    assert (made["index"], stored["index"]) == (9, 60)
    assert f"`{op}` (test_loading.py:{cause.line})" in made["cause"]
    assert "as stored" in stored["cause"]


def test_a_value_that_is_stored_so():
    guard = train(shuffled(Table(64, {9: "input"})))
    assert guard.incidents[0].cause.line is None
    assert "`sample['x']` is not finite in column 1 as stored" in report(guard)


def normalized(batch):
    return batch | {"x": batch["x"] / batch["x"].abs().amax(1, keepdim=True)}  # culprit


class Hooked(Reader):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return normalized(batch)


@pytest.mark.parametrize("where", ["the collate function", "a batch transfer hook"])
def test_a_finite_sample_that_turns_nonfinite_on_its_way(where):
    table, in_hook = Table(), "hook" in where
    table.x[9] = 0
    collate = default_collate if in_hook else lambda samples: normalized(default_collate(samples))
    guard = train(shuffled(table, collate_fn=collate), model=Hooked() if in_hook else Reader())
    assert (named(guard), guard.incidents[0].cause.line) == ([9], line_of("culprit", normalized))
    assert f") in {where}" in report(guard)


def test_a_value_that_the_precision_cannot_hold():
    table = Table()
    table.y[9] = 1e6
    guard = train(shuffled(table), precision="16-true")
    assert named(guard) == [9]
    assert "the sample is finite until its cast to the run's precision" in report(guard)


def test_padding_with_nan_is_not_the_fault_of_the_longest_sample():
    class Means(Model):
        def loss(self, batch):
            return self.net(batch).square().mean()

    def pad(clips):
        return pad_sequence(clips, batch_first=True, padding_value=math.nan)  # culprit

    guard = train(
        DataLoader([torch.randn(2 + (index == 11), 4) for index in range(32)], 8, collate_fn=pad), model=Means()
    )
    assert (guard.stats.faults, named(guard), guard.incidents[0].cause.line) == (1, [], line_of("culprit", pad))
    assert "every sample is finite until" in report(guard)


def test_noise_that_the_collate_function_draws():
    bank, draw = torch.randn(60, 4), torch.Generator().manual_seed(1)
    bank[41] = 0

    def mix(samples):
        batch, noise = default_collate(samples), bank[torch.randint(len(bank), (len(samples),), generator=draw)]
        return batch | {"x": batch["x"] + noise / noise.abs().mean(1, keepdim=True)}

    guard = train(shuffled(Table(160), collate_fn=mix), max_epochs=2)
    assert guard.stats.faults > 2
    assert named(guard) == []
    assert "collate function" in report(guard)
