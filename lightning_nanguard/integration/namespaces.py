"""Both of Lightning's namespaces, imported without changing where their shared `rank_zero_info` logs to.

Each of them points that function at its own logger when it is first imported.
"""

import sys

from lightning_utilities.core import rank_zero

_chosen = rank_zero.log if {"lightning.pytorch", "pytorch_lightning"} & sys.modules.keys() else None

import pytorch_lightning as legacy  # noqa: E402, I001
import lightning.pytorch as unified  # noqa: E402

rank_zero.log = _chosen or rank_zero.log

__all__ = ["legacy", "unified"]
