"""Stops a replay at the culprit, for a debugger."""

from typing import Any, NoReturn

from torch import Tensor

from lightning_nanguard.core.records import Cause
from lightning_nanguard.diagnosis.replay.mode import Interruption, ReplayMode
from lightning_nanguard.diagnosis.trace import values
from lightning_nanguard.diagnosis.trace.calls import is_pointwise, op_name
from lightning_nanguard.diagnosis.trace.origins import Origin
from lightning_nanguard.runtime import internals, source


class Reached(Interruption):
    """Its traceback holds the frames that called the op."""

    def __init__(self, inputs: str) -> None:
        self.inputs = inputs


class StopAt(ReplayMode):
    """Raises `Reached` ahead of an origin's op. For one in backward, that is the forward op which made its node."""

    def __init__(self, origin: Origin) -> None:
        super().__init__()
        self._origin, self._order = origin, 0
        self._first_node = internals.newest_node_number()

    def call(self, op: Any, args: Any, kwargs: Any, named: dict[str, Any], written: list[Tensor]) -> Any:
        origin, name, self._order = self._origin, op_name(op), self._order + 1
        if origin.node is None:
            is_there = self._order >= origin.order
        else:
            is_there = internals.newest_node_number() - self._first_node >= origin.node and name != "detach"
        if is_there:
            is_itself = name.strip("_") == origin.op
            raise Reached(values.describe_inputs(name, named, origin.position, is_itself and is_pointwise(op)))
        return op(*args, **kwargs)


def raise_at_culprit(cause: Cause, reached: Reached | None) -> NoReturn:
    """The traceback ends at the cause's line or, if it has none, in the innermost frame outside torch."""
    entries, entry = [], reached.__traceback__ if reached else None
    while entry is not None:
        if source.owner(entry.tb_frame.f_code.co_filename) != "framework":
            entries.append(entry)
        entry = entry.tb_next
    at_line = [
        each for each in entries if (each.tb_frame.f_code.co_filename, each.tb_lineno) == (cause.file, cause.line)
    ]
    for last in (at_line or entries)[-1:]:
        last.tb_next = None
    raise FloatingPointError(str(cause)).with_traceback(entries[0] if entries else None)
