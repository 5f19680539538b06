"""Both of Lightning's namespaces, imported without changing where their shared `rank_zero_info` logs to.

Each of them points that function at its own logger when it is first imported.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from lightning_utilities.core import rank_zero

_chosen = rank_zero.log if {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys() else None

legacy: Any = import_module("pytorch_lightning") if find_spec("pytorch_lightning") else None
"""`None` where that package is not installed."""
unified: Any = import_module("lightning.pytorch")

rank_zero.log = _chosen or rank_zero.log
