import logging
import warnings

import pytest
import torch

from lightning_nanguard.core.console import UnguardedWarning

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("lightning", "lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)


@pytest.fixture(autouse=True)
def guard_warnings(monkeypatch):
    """What the guard warns of. Some of the libraries silence all warnings, so this listens ahead of the filters."""
    heard, warn = [], warnings.warn

    def listen(message, category=None, stacklevel=1, *args, **kwargs):
        if str(message).startswith("NanGuard"):
            heard.append((category, message))
        warn(message, category, stacklevel + 1, *args, **kwargs)

    monkeypatch.setattr(warnings, "warn", listen)
    yield heard
    assert not [message for category, message in heard if category is UnguardedWarning]
