"""Failures whose causes are known. Each case in `zoo/` has a `TRUTH`, a `build()` and a line marked `# culprit`."""

import importlib
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanguard import KeepInFloat32, NanGuardCallback, TrainingHaltedError
from tests.helpers import ROOT, assert_identical, is_finite, make_trainer, ours

NAMES = sorted(path.stem for path in (ROOT / "tests/zoo").glob("[a-z]*.py"))
BY_CHANCE = ["cox_no_events", "fp16_clamp_rounds_to_one", "frozen_text_branch", "normalized_weight_rows"]
HEALTHY = [name for name in NAMES if name.startswith("healthy")]


def load(name):
    return importlib.import_module(f"tests.zoo.{name}")


def train(case, *callbacks, **options):
    model, loader, arguments = case.build()
    try:
        make_trainer(*callbacks, **{"max_epochs": -1} | arguments | options).fit(model, loader)
    except TrainingHaltedError:
        return model, True
    return model, False


def first_loss(case, weights=None):
    model, loader, _ = case.build()
    if weights is not None:
        model.load_state_dict(weights)
    return model.training_step(next(iter(loader)), 0).item()


def fails_as_stated(case):
    """Whether the unguarded case fails on this build of torch, and at the batch that it names."""

    def look(trainer, module):
        finite.append(is_finite([weight.grad for weight in module.parameters()]))

    finite = []
    train(case, LambdaCallback(on_after_backward=look))
    return not all(finite) and case.TRUTH["first_bad_batch"] in (None, finite.index(False))


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_untouched_and_gets_no_warning(name, recwarn):
    guard = NanGuardCallback(rollback_on_spike=True)
    model, halted = train(load(name), guard, max_steps=400)
    assert not halted
    assert not guard.incidents
    assert not ours(recwarn)
    assert_identical(model.state_dict(), train(load(name), max_steps=400)[0].state_dict())


@pytest.mark.parametrize("name", [name for name in NAMES if name not in HEALTHY])
def test_a_failure_is_survived_and_explained(name):
    truth = (case := load(name)).TRUTH
    guard = NanGuardCallback(**truth.get("guard", {}))
    if name in BY_CHANCE and not fails_as_stated(case):
        pytest.skip("this build of torch draws, rounds or differentiates otherwise")
    model, halted = train(case, guard)

    assert halted if truth["phase"] == "state" else is_finite(model.state_dict())
    assert truth["persistent"] in (None, halted or guard.stats.rollbacks > 0)
    if truth["phase"] == "divergence":
        assert not halted
        assert first_loss(case, model.state_dict()) < first_loss(case) / 10

    incident = guard.incidents[0]
    cause = incident.cause
    assert (incident.stage, cause.phase) == (truth.get("stage", "train"), truth["phase"])
    if truth["first_bad_batch"] is not None:
        lag = 2 if cause.phase == "optimizer" else 0
        assert 0 <= incident.total_batch_idx - truth["first_bad_batch"] <= lag
    if truth["first_bad_batch"] == 0 and truth["persistent"]:
        assert not incident.samples
    assert truth["module"] in (None, cause.module)
    assert truth["rows"] in (None, list(cause.rows or ()))
    if cause.phase in ("forward", "backward") or truth.get("in_optimizer"):
        source = Path(case.__file__).read_text().splitlines()[cause.line - 1]
        assert cause.file == case.__file__
        assert source.endswith("# culprit")
        assert source.strip() in str(incident)
        assert any(op in cause.op.lower() for op in truth["ops"])
        assert "Next time, set" not in str(incident)
    assert ("mend that code" in " ".join(str(incident).split())) >= (name == "surrogate_backward_overflow")
    assert name != "gcn_negative_degree" or cause.patch is None  # A clamp gives activations of 1e12.
    assert len(str(incident).splitlines()) <= 32


@pytest.mark.parametrize(
    ("name", "expected"), [("fp16_ffn_overflow", ("ffn.down",)), ("attention_scores_overflow", ("attn",))]
)
def test_pasting_the_reported_line_cures_an_overflow(name, expected):
    guard = NanGuardCallback()
    train(load(name), guard)
    assert guard.incidents[0].cause.fp32_modules == expected
    (line,) = [line for line in str(guard.incidents[0]).splitlines() if line.startswith("  Paste")]

    guard = NanGuardCallback()
    train(load(name), guard, eval(line.removeprefix("  Paste").strip(), {"KeepInFloat32": KeepInFloat32}))
    assert guard.stats.faults == 0
