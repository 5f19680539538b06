"""All that knows Lightning: its loops, checkpoints, loggers and private names, and every patch."""

from lightning_nanguard.adapters.lightning import (
    namespaces as namespaces,  # It has to be the first to import Lightning.
)
