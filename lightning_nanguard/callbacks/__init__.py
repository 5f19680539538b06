"""The public callbacks, one a file."""

from lightning_nanguard.adapters import lightning as lightning  # It has to be the first to import Lightning.
