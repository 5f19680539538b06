"""The tests that need a GPU, on the stand-in."""

from contextlib import nullcontext

import pytest

from tests.cuda.test_bad_arguments import (  # noqa: F401
    test_a_batch_that_the_step_edited_is_not_replayed_but_the_next_is,
    test_a_value_is_refused_before_the_kernel_runs,
    test_an_experiment_that_would_index_out_of_range_is_inconclusive,
    test_an_index_is_refused_before_the_kernel_runs,
    test_lengths_that_make_ctc_labels_of_the_padding_are_refused,
)
from tests.cuda.test_promises import (  # noqa: F401
    test_a_healthy_step_waits_for_the_device_once,
    test_a_monitor_logs_each_step_though_it_reads_it_late,
    test_a_rollback_from_host_memory,
    test_bit_for_bit,
    test_diagnosis_and_replay_with_dropout,
)
from tests.device import sim


class StandIn:
    name = "sim"
    options = staticmethod(sim.options)

    def counting_waits(self):
        return nullcontext(sim.State.waits.total)


@pytest.fixture
def device():
    return StandIn()
