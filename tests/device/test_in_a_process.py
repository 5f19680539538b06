import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the stand-in is written for torch 2.13")
def test_on_the_stand_in():
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/device"]
    environment = os.environ | {"NANGUARD_STAND_IN": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
