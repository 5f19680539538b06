"""What a report says when the replay is finite."""

import math

import pytest
import torch

from lightning_nanguard import is_replaying
from tests.helpers import Model, guarded, make_batches


def miscompiling(graph, inputs):
    """A backend whose kernels go wrong on large inputs."""

    def run(*arguments):
        is_large = any(isinstance(each, torch.Tensor) and each.max() > 100 for each in arguments)
        return [output * (math.nan if is_large else 1) for output in graph(*arguments)]

    return run


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("part", ["module", "function"])
def test_a_step_that_fails_only_when_compiled(part):
    model, made = Model(), make_batches(4)
    if part == "module":
        model.net = torch.compile(model.net, backend=miscompiling)
    else:
        model.loss = torch.compile(model.loss, backend=miscompiling)
    made[2][0][0, 0] = 1000
    (incident,) = guarded(model, made).incidents
    assert "finite in eager mode, and fails only when" in incident.cause.evidence
    assert ("module `net`" in incident.cause.evidence) == (part == "module")


def test_a_step_that_is_finite_both_ways():
    class Once(Model):
        def training_step(self, batch, batch_idx):
            self.seen += 1
            return self.loss(batch) * (math.nan if batch_idx == 1 and not is_replaying() else 1)

    model = Once()
    model.seen, model.net = torch.zeros(()), torch.compile(model.net, backend="eager")
    (incident,) = guarded(model, make_batches(3)).incidents
    assert "finite, both eager and compiled. What differs: a replay runs no hooks" in incident.cause.evidence
    assert model.seen == 2
