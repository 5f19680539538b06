"""The search for a patch walks the heap in every diagnosis. Freezing the libraries' objects keeps that short."""

import gc

import lightning.pytorch  # noqa: F401
import torch._dynamo  # noqa: F401

gc.freeze()
