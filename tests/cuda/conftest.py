import warnings
from contextlib import contextmanager

import pytest
import torch


class Cuda:
    name = "cuda"

    def options(self, precision="32-true"):
        return {"accelerator": "cuda", "precision": precision}

    @contextmanager
    def counting_waits(self):
        """Yields a function that gives the count so far."""
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                yield lambda: sum("synchronizing CUDA operation" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Cpu:
    name = "cpu"

    def options(self, precision="32-true"):
        return {"precision": precision}


@pytest.fixture
def device():
    """`tests/device/` runs the tests that take this on the stand-in too."""
    return Cuda()


@pytest.fixture(params=[Cpu, pytest.param(Cuda, marks=pytest.mark.cuda)])
def any_device(request):
    """The CPU keeps a test's expectations up to date where there is no GPU."""
    return request.param()
