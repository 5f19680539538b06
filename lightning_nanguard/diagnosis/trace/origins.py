"""Where a non-finite value began, and what it went through."""

import re
from dataclasses import dataclass
from typing import Literal

from lightning_nanguard.diagnosis.trace.sites import Site
from lightning_nanguard.diagnosis.trace.values import Position

Source = Literal["input", "state", "attribute", "constant", "remote", "forward", "backward"]

RAISED = "an error"
_INFINITE_AT_A_POINT = r"(x?log(2|10|1p|y|it)?|r?sqrt|div|reciprocal|a(cos|sin|cosh|tanh)|erfinv|\w*ctc_loss)_?"


@dataclass(frozen=True, slots=True)
class Origin:
    source: Source
    """A field of the batch, a weight or buffer, another tensor that a module holds, a constant in the code, another
    rank, or an op's result."""
    order: int
    value: str
    """`NaN`, `inf`, `-inf` or `RAISED`."""
    op: str | None = None
    site: Site | None = None
    name: str | None = None
    """Of the field, weight, buffer or attribute."""
    columns: str = ""
    inputs: str = ""
    overflow: str = ""
    """How large the result would have been, where it passed the limit of a half precision."""
    written_out: bool = False
    """Whether the value was among the op's arguments, as a Python number."""
    node: int | None = None
    """In backward: the autograd node, numbered from the start of the replay."""
    position: Position | None = None
    backward_line: tuple[str, int] | None = None
    earlier: "Taint | None" = None
    """A value that was harmless until this op met it."""

    @property
    def may_be_overflow(self) -> bool:
        """Whether it began with values that grew too large, as opposed to bad data or an op outside its domain."""
        if self.overflow or (self.earlier is not None and self.earlier.origin.may_be_overflow):
            return True
        is_computed_inf = self.source in ("forward", "backward") and "inf" in self.value
        return is_computed_inf and not re.fullmatch(_INFINITE_AT_A_POINT, self.op or "")


@dataclass(frozen=True, slots=True)
class Taint:
    """What is known about the NaNs in one storage, or about its Infs."""

    origin: Origin
    nan: bool
    turned: tuple[str, Site] | None = None
    """The op that turned the Inf into NaN."""
    rows: tuple[tuple[bool, tuple[int, ...]], ...] = ()
    hops: int = 0

    @property
    def row_guesses(self) -> tuple[tuple[bool, tuple[int, ...]], ...]:
        return self.rows + (self.origin.earlier.rows if self.origin.earlier else ())

    @property
    def is_deliberate(self) -> bool:
        """An Inf that was written on purpose, such as a mask."""
        return not self.nan and self.origin.source in ("state", "attribute", "constant")

    @property
    def is_passive(self) -> bool:
        """An Inf that no op computed, and that may well be harmless."""
        return self.is_deliberate or (not self.nan and self.origin.source == "input")

    @property
    def is_unexplained(self) -> bool:
        """NaN from outside the dispatcher's sight. The first op that reads it is the best lead there is."""
        return self.nan and self.origin.source == "constant"

    @property
    def rank(self) -> tuple[int, ...]:
        """Sorts first the taint that is likeliest to matter.

        An Inf in every row, or from the logarithm of 0, may be a computed mask.
        """
        origin = self.origin
        like_a_mask = (not self.nan and not self.rows, not self.nan and origin.op == "log")
        return not self.nan, self.is_deliberate, self.is_passive, origin.source == "remote", *like_a_mask, origin.order
