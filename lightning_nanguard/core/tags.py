"""The names under which values are logged."""

SCALARS = "nanguard/"
BLOCK_NORM = "nanguard_grad_norm/"
NONFINITE = "nanguard_nonfinite/"
INCIDENT_TEXT = "nanguard_incident/"

PLUGIN = "nanguard"
"""The TensorBoard plugin, and the prefix of the records that it reads."""
