"""The stand-in changes its process for good. `test_in_a_process.py` starts one for the other tests here."""

import gc
import os

import pytest

if os.environ.get("NANGUARD_STAND_IN"):
    from tests.device import sim

    collect_ignore = ["test_in_a_process.py"]

    @pytest.fixture(scope="session", autouse=True)
    def _quick_collections():
        gc.freeze()

    @pytest.fixture(autouse=True)
    def _a_fresh_device():
        gc.collect()
        sim.State.reset()

else:
    collect_ignore_glob = ["test_sim_*.py"]
