"""When a patch is offered and when it is not, and what the search leaves behind."""

import linecache
import os
import re
import signal
import subprocess
import time
import types
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanguard import is_replaying
from lightning_nanguard.core.finding import PATCH, Finding
from lightning_nanguard.core.formats import incidents
from tests.diagnosis.repairs.scripts import BAD_ROW, added, git_apply, load, script, train, write
from tests.helpers import ROOT, assert_identical

LOG_OF_ZERO = ("return F.l1_loss(self.net(x), y.log())", "y[row, 1] = 0")
CLAMPED = "return F.l1_loss(self.net(x), y.clamp(min=1e-8).log())"


def first_incident(text, **options):
    return train(load(write(text)), **options)[0].incidents[0]


def in_one_line(incident):
    return " ".join(str(incident).split())


# What is offered


def test_the_report_shows_the_lines_and_what_was_measured():
    incident = first_incident(script(*LOG_OF_ZERO))
    lines = str(incident).splitlines()
    start = lines.index(f"  Patch       - {LOG_OF_ZERO[0]}")
    assert lines[start + 1] == f"              + {CLAMPED}"
    assert "on 3 healthy batches nothing changes" in in_one_line(incident)
    assert incident.cause.advice.startswith(f"Look at the data in row {BAD_ROW} first.")
    assert Path(incident.path, "fix.patch").read_text() == incident.cause.patch
    stored = incidents.read(incident.path)
    assert (stored.cause.patch, str(stored)) == (incident.cause.patch, str(incident))


def test_a_patch_is_never_wrapped_and_a_long_one_is_cut():
    changed = [f"+ {'x ' * 80}{number}" for number in range(15)]
    shown = Finding("headline", ((PATCH, "\n".join(changed)),)).as_report().splitlines()[1:]
    assert [line[14:] for line in shown] == [*changed[:9], "and 6 more lines"]


def test_a_saturated_classifier_learns_after_the_patch():
    path = write(script("return F.nll_loss(self.net(x).softmax(1).log(), label)", lr=100, steps=60))
    git_apply(train(load(path))[0].incidents[0])
    patched = load(path)
    guard, model = train(patched)
    x, _, label, _ = patched.build()[1].dataset.tensors
    assert not guard.stats.faults
    assert (model.net(x).argmax(1) == label).float().mean() > 0.8


def test_other_callers_get_the_probabilities_that_they_got_before():
    members = """
        def forward(self, x):
            return F.softmax(self.net(x), dim=1)
        def confidence(self, x):
            return self.forward(x).amax(1)
    """
    path = write(script("return F.nll_loss(self(x).log(), label)", members=members, lr=60, steps=12))
    before = load(path)
    incident = train(before)[0].incidents[0]
    assert "return F.nll_loss(self(x).log_softmax(1), label)" in added(incident.cause.patch)
    assert "check its other callers" in incident.cause.advice
    git_apply(incident)
    x = torch.randn(5, 6)
    assert_identical(load(path).build()[0].confidence(x), before.build()[0].confidence(x))


@pytest.mark.parametrize(
    "name", ["all_labels_ignored", "attention_fully_masked_row", "nan_label_masked_too_late", "sqrt_zero_distance"]
)
def test_a_zoo_case_trains_to_the_end_with_its_patch(name):
    path = write((ROOT / f"tests/zoo/{name}.py").read_text())
    guard, skipping = train(case := load(path))
    subprocess.run(["patch", "--silent", path], input=guard.incidents[0].cause.patch, text=True, check=True)
    guard, patched = train(load(path))
    batch = next(iter(case.build()[1]))
    assert not guard.incidents
    assert patched.training_step(batch, 0) < 1.1 * skipping.training_step(batch, 0)


@pytest.mark.parametrize("name", ["acos_at_one", "entropy_neg_inf_times_zero", "log_zero_box_width"])
def test_a_zoo_patch_applies_with_git(name):
    path = write((ROOT / f"tests/zoo/{name}.py").read_text())
    git_apply(train(load(path), max_steps=20)[0].incidents[0])
    assert not train(load(path), max_steps=20)[0].incidents


# What is not


@pytest.mark.parametrize(
    ("step", "spoil", "why"),
    [
        pytest.param("return F.mse_loss(self.net(x).exp(), y)", "x[row] *= 300", "against a usual", id="huge loss"),
        pytest.param(
            "return F.l1_loss(self.net(x), y.log())", "y[:, 0] = 1e-35; y[row, 1] = 0", "changes", id="changes healthy"
        ),
        pytest.param(LOG_OF_ZERO[0], "y[:, 1] = 0", "no healthy batch runs", id="every batch fails"),
        pytest.param(
            "late = (self.net(x) - 8).log().mean() if batch_idx > 3 else 0\nreturn self.net(x).std() + late / 999",
            "",
            "no healthy batch runs",
            id="a term that starts late",
        ),
        pytest.param(
            "return F.mse_loss(self.net(x).abs().pow(0.3), y)", "x[:] = 0", "could hide the bug", id="stops learning"
        ),
        pytest.param(
            "s = self.net(x) * 1000\nreturn (s.exp().sum(1).log() - s[:, 0]).mean()",
            "",
            "no step has been healthy",
            id="never normalized",
        ),
    ],
)
def test_a_finite_step_is_not_enough(step, spoil, why):
    incident = first_incident(script(step, spoil))
    assert incident.cause.patch is None
    assert why in in_one_line(incident).partition("No patch")[2]
    assert "Untested" in incident.cause.advice
    assert not Path(incident.path, "fix.patch").exists()


def test_probabilities_that_saturate_get_no_clamp():
    step = "return F.nll_loss((self.net(x).softmax(1) * 0.5).log(), label)"
    incident = first_incident(script(step, "x *= 12; x[row] *= 100"))
    assert incident.cause.patch is None
    assert "`softmax` (train.py:" in incident.cause.evidence
    assert "log_softmax" in incident.cause.advice


def test_a_divisor_that_could_be_negative_gets_no_floor():
    step = "return F.l1_loss(self.net(x / x.mean(1, keepdim=True)), y)"
    patch = first_incident(script(step, "x += 2; x[:, 0] -= 3; x[row] = 0")).cause.patch
    assert "masked_fill" in added(patch)
    assert "clamp" not in patch


def test_a_bad_input_gets_no_patch():
    cause = first_incident(script("return F.l1_loss(self.net(x), y)", "x[row] = math.nan")).cause
    assert (cause.phase, cause.patch) == ("input", None)
    assert not re.search(r"\b[Pp]atch\b", cause.evidence)


@pytest.mark.parametrize(
    ("step", "spoil", "found", "advised"),
    [
        (
            "s = self.net(x) @ self.net(x).T * 500\nreturn -((s - s.amax()).exp() * mask[:, :1]).sum(1).log().mean()",
            "",
            "`exp` (train.py:22) underflowed to 0",
            "normalize",
        ),
        (
            "w = 1 / np.zeros(4)\nreturn (self.net(x) * torch.tensor(w, dtype=torch.float32)).mean()",
            "",
            "NumPy reported `divide by zero` (train.py:21)",
            "NumPy",
        ),
        ("return ((self.net(x) - y) ** 2).mean()", "y[row] = -1e30", "`batch[1]` holds values as large", "too large"),
        ("return (self.net(x) + torch.log1p(-y)).mean()", "y[:, 0] = 1", "", "above -1"),
        ("return self.net(x).exp().reciprocal().mean()", "x[:] = 300 * x.sign()", "", "exponent"),
    ],
    ids=["underflow", "numpy", "square", "log1p", "exp"],
)
def test_without_a_patch_the_advice_fits_the_values(step, spoil, found, advised):
    cause = first_incident(script(step, spoil)).cause
    assert cause.patch is None
    assert found in cause.evidence
    assert advised in cause.advice
    assert not any(unfit in cause.advice for unfit in ("1e-8", "`where`", "base"))


# Files


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("    ", "\t").encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n# é\n{text}".encode("latin-1"),
        lambda text: text.replace("logged(y):", "logged(y):  # é \x0c \u2028").rstrip().encode(),
    ],
    ids=["crlf", "tabs and a BOM", "latin-1", "no final newline"],
)
def test_the_patch_applies_from_the_repositorys_root(save):
    text = script("return F.l1_loss(self.net(x), logged(y))", LOG_OF_ZERO[1]) + "def logged(y):\n    return y.log()\n"
    subprocess.run(["git", "init", "-q", "repository"], check=True)
    path = write(save(text), "repository/my models/train.py")
    incident = train(load(path))[0].incidents[0]
    assert path.read_bytes() == save(text)
    git_apply(incident, "repository")
    assert path.read_bytes() == save(text.replace("y.log()", "y.clamp(min=1e-8).log()"))


@pytest.mark.parametrize(
    "change", [lambda text: "\n" + text, lambda text: text.replace("l1_", "mse_"), lambda _: "def"]
)
def test_a_file_that_changed_since_it_was_imported_gets_no_patch(change):
    module = load(path := write(script(*LOG_OF_ZERO)))
    path.write_text(change(path.read_text()))
    cause = train(module)[0].incidents[0].cause
    assert cause.patch is None
    assert "train.py has changed since it was imported" in cause.evidence


def test_so_does_one_that_is_saved_during_the_run():
    def save(*args):
        os.utime(path, (time.time(),) * 2)

    path = write(script(*LOG_OF_ZERO))
    assert train(load(path), LambdaCallback(on_train_batch_start=save))[0].incidents[0].cause.patch is None


def test_a_notebook_cell_gets_the_line_without_a_file(monkeypatch):
    imports, _, rest = (text := script(*LOG_OF_ZERO)).partition("class Model")
    name, cell = "/tmp/ipykernel_1/2.py", types.ModuleType("cell")
    monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
    for statements in (imports, "\n" * imports.count("\n") + "class Model" + rest):
        exec(compile(statements, name, "exec"), vars(cell))
    incident = train(cell)[0].incidents[0]
    assert incident.cause.patch is None
    assert f"+ {CLAMPED}" in str(incident)
    assert not Path(incident.path, "fix.patch").exists()


# Traces


def hooked(hook):
    """A script whose step first calls `hook`, with whether its code has been swapped."""
    module = load(write(script(f"HOOK()\n{LOG_OF_ZERO[0]}", LOG_OF_ZERO[1], top="RUNS = []\nRUNS.append(1)", steps=8)))
    original = module.Model.training_step.__code__
    module.HOOK = lambda: hook(module.Model.training_step.__code__ is not original)
    return module, original


def test_the_search_leaves_no_trace_and_runs_once():
    swapped = []
    module, original = hooked(swapped.append)
    guard, model = train(module, max_steps=16)
    assert guard.incidents[0].count == 2
    assert sum(swapped) == 5  # The failing batch twice, and three healthy ones.
    assert module.Model.training_step.__code__ is original
    assert module.RUNS == [1]
    assert_identical(model.state_dict(), train(module, guard={"diagnose": False}, max_steps=16)[1].state_dict())


def test_an_edit_that_raises_does_not_pass():
    module, original = hooked(lambda is_swapped: 1 / (not is_swapped))
    assert train(module)[0].incidents[0].cause.patch is None
    assert module.Model.training_step.__code__ is original


def test_a_signals_handler_never_sees_swapped_code():
    seen = []
    module, original = hooked(lambda is_swapped: is_swapped and signal.raise_signal(signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.append(module.Model.training_step.__code__))
    try:
        cause = train(module)[0].incidents[0].cause
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert seen == [original]
    assert "a signal arrived" in cause.evidence


def test_the_search_keeps_to_the_timeout(monkeypatch):
    clock, late = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 1000 * len(late))
    module, original = hooked(lambda is_swapped: is_swapped and is_replaying() and late.append(1))
    cause = train(module)[0].incidents[0].cause
    assert (cause.op, cause.patch, late) == ("log", None, [1])
    assert "it ran past `diagnosis_timeout`" in cause.evidence
    assert module.Model.training_step.__code__ is original
