"""Which module and source line an op was called from."""

import inspect
import os
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor, nn

from lightning_nanguard.runtime import source, state

_FUNCTION_APPLY = torch.autograd.function.__file__

Line = tuple[str, int]


@dataclass(frozen=True, slots=True)
class Site:
    module: str
    line: Line | None
    """The innermost frame outside torch, Lightning and this package."""
    user_line: Line | None
    """The innermost frame that is in no installed library."""
    function_line: Line | None
    """Inside a custom autograd Function: the line that applied it."""

    def __str__(self) -> str:
        return f"{os.path.basename(self.line[0])}:{self.line[1]}" if self.line else self.module or "the step"


def _is_function_method(frame: FrameType, names: tuple[str, ...] = ("forward", "backward")) -> bool:
    """Newer versions of torch apply an autograd Function from C++, which leaves no frame of its own."""
    code = frame.f_code
    if code.co_name not in names or not code.co_argcount or code.co_varnames[0] == "self":
        return False
    home = frame.f_globals.get(code.co_qualname.partition(".")[0])
    has_context = isinstance(frame.f_locals.get(code.co_varnames[0]), torch.autograd.function.FunctionCtx)
    return has_context or (isinstance(home, type) and issubclass(home, torch.autograd.Function))


class Sites:
    """Reads the Python stack, which needs no hooks and also sees into a checkpoint's recomputation."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {id(module): name for name, module in state.named_modules(model)}

    def caller(self) -> tuple[str | None, list[Tensor]]:
        """The custom autograd Function that is running, if any, and the tensors that it was called with.

        Outside one, they are those of the innermost function that is no part of torch.
        """
        frames = [frame for frame in source.frames() if source.owner(frame.f_code.co_filename) != "framework"]
        function = next(filter(_is_function_method, frames), None)
        if (frame := function or next(iter(frames), None)) is None:
            return None, []
        names = inspect.getargvalues(frame)
        given = [names.locals.get(name) for name in names.args] + list(names.locals.get(names.varargs or "", ()))
        name = function and function.f_code.co_qualname.split(".")[-2:][0]
        return name, [value for value in given if isinstance(value, Tensor)]

    def here(self) -> Site:
        module = line = user_line = function_line = None
        in_function = False
        for frame in source.frames():
            code = frame.f_code
            if module is None and code.co_argcount and code.co_varnames[0] == "self":
                module = self._names.get(id(frame.f_locals.get("self")))
            kind = source.owner(code.co_filename)
            if kind != "framework":
                position = (code.co_filename, frame.f_lineno)
                line = line or position
                if kind == "user":
                    user_line = user_line or position
                if in_function:
                    function_line = function_line or position
                in_function = in_function or _is_function_method(frame, ("forward",))
            elif code.co_filename == _FUNCTION_APPLY and code.co_name == "apply":
                in_function = True
        return Site(module or "", line, user_line, function_line)
