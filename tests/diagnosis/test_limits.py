"""A diagnosis keeps to its limits, and a damaged folder gives the documented error."""

import json
import math
from pathlib import Path

import pytest
import torch

from lightning_nanguard import cli, is_replaying, replay
from tests.helpers import Model, Sabotage, guarded, make_batches, reproduced


class Counting(Model):
    replays = 0

    def loss(self, batch):
        Counting.replays += is_replaying()
        return super().loss(batch)


def replays_of(made, *callbacks, **keywords):
    Counting.replays = 0
    guard = guarded(Counting(), made, *callbacks, guard=keywords)
    return Counting.replays, guard


@pytest.mark.parametrize("bad_rows", [slice(None, None, 2), slice(7, 8), slice(None)], ids=["half", "one", "all"])
def test_the_number_of_replays_does_not_grow_with_the_batch(bad_rows):
    x = torch.ones(50_000, 4)
    x[bad_rows, 0] = math.nan
    count, guard = replays_of([(x, torch.ones(50_000, 1), torch.ones(50_000, 2))], save_reproductions=0)
    assert guard.incidents[0].cause.phase == "input"
    assert count <= 30


def test_the_timeout_binds_the_trials_of_a_rollback_too():
    count, guard = replays_of(make_batches(20), Sabotage([12], 1e30), patience=3, diagnosis_timeout=1e-9)
    assert guard.stats.rollbacks == 1
    assert count <= 6


@pytest.fixture
def folder():
    return Path(reproduced(Model(), make_batches(2, {1: "input"}))[0].path)


def test_a_reproduction_with_a_key_missing_or_of_another_type(folder):
    path = folder / "reproduction.pt"
    saved, refusals = torch.load(path, weights_only=True), []
    for key in saved:
        for damaged in ({name: value for name, value in saved.items() if name != key}, saved | {key: {"a": [1]}}):
            torch.save(damaged, path)
            try:
                assert replay(folder, Model()).phase == "input", key
            except ValueError as error:
                refusals.append(str(error))
    assert len(refusals) > len(saved)
    assert all(folder.name in text for text in refusals), refusals


@pytest.mark.parametrize("name", ["reproduction.pt", "incident.json"])
def test_a_file_that_is_cut_short_empty_or_gone(name, folder):
    data = (path := folder / name).read_bytes()
    for damage in (lambda: path.write_bytes(data[:200]), lambda: path.write_bytes(b""), path.unlink):
        damage()
        with pytest.raises(ValueError, match=folder.name):
            replay(folder, Model())


def test_a_record_with_a_value_of_another_type(folder, capsys):
    record = json.loads((path := folder / "incident.json").read_text())
    for key in ("count", "epoch", "action", "parameters", "cause"):
        path.write_text(json.dumps(record | {"incident": record["incident"] | {key: "three"}}))
        assert cli.main(["report", str(folder)]) == 1, key
        assert "incident.json" in capsys.readouterr().err
