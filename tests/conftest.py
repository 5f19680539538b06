import logging

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Shrinking a failure would take hundreds of fits.
settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "cuda" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(autouse=True)
def _nothing_goes_unguarded(request, caplog):
    """The guard turns its own failures into warnings. In a test that does not expect one, that hides a bug."""
    failures = []
    handler = logging.Handler()
    handler.emit = lambda record: record.levelno == logging.DEBUG and failures.append(handler.format(record))
    caplog.set_level(logging.DEBUG, "lightning_nanguard")
    caplog.handler.setLevel(logging.INFO)
    logging.root.addHandler(handler)
    handler.addFilter(logging.Filter("lightning_nanguard"))
    yield
    logging.root.removeHandler(handler)
    if not request.node.get_closest_marker("unguarded"):
        assert not failures, "\n".join(failures)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture
def checked_distributions():
    """That is the default, until `torch.compile` has run in the process."""
    torch.distributions.Distribution.set_default_validate_args(True)
