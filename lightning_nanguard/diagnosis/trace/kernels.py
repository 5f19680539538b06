"""Kernels that the dispatcher does not see, such as Triton's. They fill a fresh tensor through its pointer."""

import re
from dataclasses import dataclass, replace

from lightning_nanguard.diagnosis.trace.origins import Origin, Taint

ALLOCATES = re.compile(r"(new_)?(empty|zeros|full)(_like|_strided)?")
UNSEEN = "no op of torch wrote these values, so a custom kernel did, or they were never initialized"


@dataclass(frozen=True, slots=True)
class Allocation:
    """A fresh tensor, in case it turns out to hold values that no op put there."""

    origin: Origin
    """The code that asked for it."""
    inputs: list[Taint]
    """Of that code's arguments."""
    reference: object
    """Keeps the tensor's key from being reused."""

    def taint(self, value: str, nan: bool) -> Taint:
        """What went into the kernel not finite is taken to have come out of it so."""
        suspects = [taint for taint in self.inputs if not taint.is_passive and (nan or not taint.nan)]
        if self.origin.source == "backward":
            suspects = [taint for taint in suspects if taint.origin.source in ("backward", "remote")]
        if not suspects:
            return Taint(replace(self.origin, value=value), nan)
        taint = min(suspects, key=lambda taint: taint.rank)
        return replace(taint, nan=nan, hops=taint.hops + 1)
