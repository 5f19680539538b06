import sys

import pytest


@pytest.fixture(autouse=True)
def _a_fresh_accelerate(monkeypatch):
    """Its state is global, and keeps the first precision that it was given."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)  # noqa: SLF001
        state.GradientState._reset_state()  # noqa: SLF001
