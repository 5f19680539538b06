"""Incident folders, `replay` and `nanguard report`."""

import copy
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch

from lightning_nanguard import NanGuardCallback, replay
from lightning_nanguard.cli import main
from lightning_nanguard.diagnosis import reproduction
from tests.diagnosis.test_investigation import CONTAINERS, Unpacking
from tests.helpers import PRECISIONS, ROOT, Manual, Model, assert_identical, fit, guarded, make_batches, reproduced


def noisy(kind=Model):
    return kind(batch_norm=True, dropout=0.5)


@pytest.fixture
def incident():
    return reproduced(noisy(), make_batches(5, {3: "backward"}), guard={"dirpath": "run"})[0]


def test_a_new_process_finds_the_same_cause(incident):
    program = (
        "import sys; from lightning_nanguard import replay; from tests.helpers import Model;"
        "print(repr(replay(sys.argv[1], Model(batch_norm=True, dropout=0.5))))"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", program, incident.path], capture_output=True, text=True, env=environment
    )
    assert result.stdout.startswith(repr(incident.cause).partition("\\nPatch: ")[0]), result.stderr


@pytest.mark.parametrize("kind", [Model, Manual])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_replay_matches_and_leaves_the_module_alone(kind, precision):
    original = reproduced(noisy(kind), make_batches(5, {3: "forward"}), precision=precision)[0]
    model = noisy(kind).eval()
    before, rng = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    cause = replay(Path(original.path), model)
    assert cause == original.cause
    assert original.cause.evidence.startswith(cause.evidence)  # Only a run has healthy batches to test a patch on.
    assert_identical([model.state_dict(), torch.get_rng_state()], [before, rng])
    assert not model.training


def test_replay_says_when_the_code_is_fixed(incident):
    class Fixed(Model):
        def loss(self, batch):
            return super().loss((*batch[:2], batch[2] + 1e-6))

    cause = replay(incident.path, noisy(Fixed))
    assert cause.phase == "unknown"
    assert str(cause).startswith("the step is finite")


def test_a_fault_that_was_not_diagnosed_can_be_later():
    (original,) = reproduced(noisy(), make_batches(3, {1: "forward"}), guard={"diagnose": False})
    assert (original.cause.phase, replay(original.path, noisy()).op) == ("unknown", "log")


@pytest.mark.parametrize("name", CONTAINERS)
def test_any_batch_is_stored_without_pickle(name):
    model = Unpacking()
    model.container = CONTAINERS[name][0]
    (original,) = reproduced(model, make_batches(2, {1: "input"}))
    assert original.cause.evidence.startswith(replay(original.path, Unpacking()).evidence)  # Only a run has a dataset.


def test_a_batch_of_the_users_own_class():
    class Rows:
        def __init__(self, x, y, gate):
            self.x, self.y, self.gate = x, y, gate

        def pop(self, name):
            return vars(self).pop(name)

    model = Unpacking()
    model.container = Rows
    (original,) = reproduced(model, make_batches(2, {1: "backward"}))
    assert original.cause.evidence.startswith(replay(original.path, Unpacking()).evidence)


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_large_frozen_weights_are_left_out_and_checked(precision, monkeypatch):
    def adapted():
        model = Model()
        model.base = torch.nn.Linear(500, 500).requires_grad_(False)
        return model

    monkeypatch.setattr(reproduction, "MAX_FROZEN_BYTES", 100_000)
    (original,) = reproduced(adapted(), make_batches(2, {1: "forward"}), precision=precision)
    assert Path(original.path, "reproduction.pt").stat().st_size < 50_000
    model = adapted()
    assert replay(original.path, model) == original.cause
    assert model.base.weight.dtype is torch.float32
    model.base.bias[7] += 1
    with pytest.raises(ValueError, match=r"other values in base\.bias\."):
        replay(original.path, model)
    with pytest.raises(ValueError, match=r"does not fit.*base\.weight"):
        replay(original.path, Model())


def test_a_reproduction_holds_the_batch_and_not_the_dataset_around_it():
    class WithExtras(Model):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return [*batch, torch.zeros(1_000_000)[:6], np.arange(6), ["name"] * 6, None]

        def training_step(self, batch, batch_idx):
            return self.loss(batch[:3]) * batch[4].sum()

    (original,) = reproduced(WithExtras(), make_batches(2, {1: "forward"}))
    assert Path(original.path, "reproduction.pt").stat().st_size < 100_000
    assert replay(original.path, WithExtras()) == original.cause


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_only_so_many_incidents_keep_training_data(limit):
    made = make_batches(6, {1: "input", 2: "forward", 3: "backward"})
    incidents = guarded(Model(), made, guard={"save_reproductions": limit}).incidents
    assert [Path(each.path, "reproduction.pt").exists() for each in incidents] == [index < limit for index in range(3)]
    with pytest.raises(ValueError, match="holds no reproduction"):
        replay(incidents[-1].path, Model())


@pytest.mark.parametrize("folder", ["run", "run[lr=1]"])
def test_any_fsspec_url_will_do(folder, capsys):
    guard = NanGuardCallback(dirpath=f"memory://bucket/{folder}", action="halt", patience=1, save_reproductions=1)
    with pytest.raises(RuntimeError) as raised:
        fit(Model(), make_batches(3, {1: "forward"}), guard)
    assert replay(guard.incidents[0].path, Model()) == guard.incidents[0].cause
    assert fsspec.filesystem("memory").exists(raised.value.checkpoint_path)
    assert main(["report", "memory://bucket"]) == 0
    assert "`log` in module `gate`" in capsys.readouterr().out
    assert not list(Path().iterdir())


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
    "foreign json": lambda path: path.write_text("[1, 2]"),
    "foreign tensors": lambda path: torch.save({"weight": torch.ones(2)}, path),
    "pickle": lambda path: path.write_bytes(pickle.dumps(Trap())),
    "torch pickle": lambda path: torch.save(Trap(), path),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["incident.json", "reproduction.pt"])
def test_a_damaged_or_foreign_folder_gets_a_clear_error(incident, file, damage):
    DAMAGE[damage](Path(incident.path, file))
    with pytest.raises(ValueError, match=incident.path):
        replay(incident.path, noisy())
    assert not Path("sprung").exists()


def test_another_model_is_refused(incident):
    with pytest.raises(ValueError, match=r"does not fit the saved weights.*net\.1\.weight"):
        replay(incident.path, Model())


def test_report_prints_every_incident_with_its_final_count(capsys):
    incidents = guarded(
        Model(), make_batches(9, {1: "input", 3: "forward", 5: "input"}), guard={"dirpath": "a [1]/b"}
    ).incidents
    assert main(["report", "."]) == 0
    printed = capsys.readouterr().out.replace(f"{Path.cwd()}/", "")
    assert printed == "".join(f"{incident}\n\n" for incident in incidents)
    assert "2 times" in Path(incidents[0].path, "report.md").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(version=99), "upgrade lightning-nanguard"),
        (lambda record: record["incident"].update(count="many"), "is damaged"),
        (lambda record: record["incident"].pop("cause"), "is damaged"),
    ],
)
def test_report_names_what_it_cannot_read_and_prints_the_rest(change, message, capsys):
    first, _ = reproduced(Model(), make_batches(4, {1: "input", 3: "forward"}), guard={"dirpath": "run"})
    path = Path(first.path, "incident.json")
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))
    assert main(["report", "run"]) == 1
    captured = capsys.readouterr()
    assert message in captured.err
    assert "`log` in module `gate`" in captured.out


def test_report_on_a_folder_without_incidents_or_on_none(capsys):
    assert (main(["report", "."]), main(["report", "absent"])) == (0, 1)
    assert capsys.readouterr() == ("There are no incidents in .\n", "nanguard: absent is not a folder\n")
