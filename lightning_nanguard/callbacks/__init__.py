"""The public callbacks, one a file."""

from lightning_nanguard import integration as integration  # It has to be the first to import Lightning.
