"""Finite gradients that would ruin the run."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests.helpers import Manual, Sabotage, adam, assert_identical, make_trainer
from tests.samples import Reader, Table, named, report, shuffled, train

SPIKES = {"rollback_on_spike": True}


def with_target(value, *indices, size=160):
    table = Table(size)
    table.y[list(indices)] = value
    return table


@pytest.mark.parametrize("index", [1, 77])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_sample_that_would_overflow_adams_state(index, accumulate):
    class Linear(Reader):
        def loss(self, batch):
            return (self.net[0](batch["x"]) - batch["y"]).square().mean()

    table = Table(160)
    table.x[index, 0] = 1e13
    guard = train(DataLoader(table, 8), model=Linear(optimizer=adam), max_epochs=2, accumulate_grad_batches=accumulate)
    (incident,) = guard.incidents
    assert (incident.cause.phase, incident.batch_idx, incident.cause.rows) == ("outlier", index // 8, (index % 8,))
    assert (incident.samples, guard.stats.skipped_steps, guard.stats.rollbacks) == ((index,), 2, 0)
    assert "would overflow the state of `AdamW`" in report(guard)


@pytest.mark.parametrize("on_bad_samples", ["skip_step", "replace"])
def test_a_spike_is_skipped_and_named_but_makes_no_sample_bad(on_bad_samples):
    guard = train(shuffled(with_target(1e6, 77, 90)), guard=SPIKES | {"on_bad_samples": on_bad_samples}, max_epochs=2)
    assert (named(guard), guard.stats.rollbacks) == ([77, 90], 0)
    assert (guard.stats.skipped_steps, guard.stats.replaced_samples) == (4, 0)


@pytest.mark.parametrize(("keywords", "options"), [({}, {}), (SPIKES, {"gradient_clip_val": 1.0})])
def test_a_spike_is_left_alone_by_default_and_under_clipping(keywords, options):
    loader = DataLoader(with_target(1e5, 77), 8)
    make_trainer(**options).fit(plain := Reader(optimizer=adam), loader)
    model = Reader(optimizer=adam)
    assert not train(loader, model=model, guard=keywords, **options).incidents
    assert_identical(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("clips", [False, True])
def test_manual_optimization(clips):
    class Clips(Reader, Manual):
        def training_step(self, batch, batch_idx):
            optimizer = self.optimizers()[0]
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            if clips:
                torch.nn.utils.clip_grad_norm_(self.parameters(), 1)
            optimizer.step()

    guard = train(DataLoader(with_target(1e6, 77), 8), model=Clips(), guard=SPIKES)
    assert (named(guard), guard.stats.skipped_steps) == (([], 0) if clips else ([77], 1))


def test_broken_weights_are_no_outlier():
    guard = train(shuffled(Table(400)), Sabotage([20], 1e4), guard=SPIKES)
    assert ([incident.cause.phase for incident in guard.incidents], guard.stats.rollbacks) == (["divergence"] * 2, 1)


@pytest.mark.parametrize("diagnose", [True, False])
def test_a_new_level_of_the_data_costs_patience_steps(diagnose):
    (table := Table(400)).y[160:] *= 1e4
    guard = train(DataLoader(table, 8), model=Reader(optimizer=adam), guard={"diagnose": diagnose} | SPIKES)
    assert (guard.stats.skipped_steps, guard.stats.replaced_samples, guard.stats.rollbacks) == (10, 0, 0)


def test_warn_names_the_sample_and_changes_nothing():
    loader = DataLoader(with_target(1e18, 77), 8)

    class Steep(Reader):
        def loss(self, batch):
            return (self.net(batch["x"]) * batch["y"] * 1e6).mean()

    make_trainer().fit(plain := Steep(optimizer=adam), loader)
    guard = train(loader, model=(model := Steep(optimizer=adam)), guard={"action": "warn"})
    assert guard.incidents[0].samples == (77,)
    assert_identical(model.state_dict(), plain.state_dict())
