"""The tests that need a GPU, on the stand-in."""

from contextlib import nullcontext

import pytest

from tests.device import sim
from tests.test_cuda import (  # noqa: F401
    test_a_healthy_step_waits_for_the_device_once,
    test_a_rollback_from_host_memory,
    test_bit_for_bit,
    test_diagnosis_and_replay_with_dropout,
)


class StandIn:
    name = "sim"
    options = staticmethod(sim.options)

    def counting_waits(self):
        return nullcontext(sim.State.waits.total)


@pytest.fixture
def device():
    return StandIn()
