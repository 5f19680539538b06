"""Calls a loss function again, for a replay."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nanguard.adapters.plain import internals
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.runtime.internals import is_a
from lightning_nanguard.runtime.runner import StepRunner, loss_in
from lightning_nanguard.runtime.state import TrainingState, device_of

SPREAD = "*"
"""Among a step's arguments it says that the batch holds the function's inputs, and is not the only one."""
WORDS = {
    "`gradient_clip_val`": "`max_norm`",
    '`precision="bf16-mixed"`': "autocast to `torch.bfloat16`",
    "did not come from `self.manual_backward`": "did not come from `guard.loss`",
    "a replay runs no hooks, and": "a replay gets only the function's inputs, so pass the labels too. It",
}
"""What a report says in place of Lightning's words."""


def checked(output: Any) -> Tensor:
    if not isinstance(loss := loss_in(output), Tensor):
        raise TypeError(
            'The function should return the loss, a tuple that begins with it or a dict with a "loss", and not a'
            f" {type(output).__name__}."
        )
    return loss


def call(function: Callable[..., Any], batch: Any, *marks: Any) -> Any:
    return function(*batch) if SPREAD in marks else function(batch)


class FunctionRunner(StepRunner):
    """A step's arguments are its batch and then, unless there is one `function` for all steps, its own."""

    def __init__(self, model: nn.Module, function: Callable[..., Any] | None = None, scaler: object = None) -> None:
        *wrappers, inner = internals.layers(model)
        parallel = next((each for each in wrappers if "DataParallel" in type(each).__name__), inner)
        super().__init__(TrainingState(inner, device_of(inner), scaler, parallel))
        self._given, self._function = model, function
        self._own_dtype = next(filter(None, map(internals.autocast_dtype, model.modules())), None)
        self.note_autocast()

    def note_autocast(self) -> None:
        """Replay under the one that is in force now."""
        kind = self.state.device.type
        self.outer_dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.autocast_dtype = self.outer_dtype or self._own_dtype

    def forward_context(self) -> AbstractContextManager[Any]:
        return self.in_precision(self.outer_dtype)

    def detach(self, stack: ExitStack, position: Position) -> None:
        internals.allow_backward(stack)
        for module in self._given.modules():
            if is_a(module, "DistributedDataParallel"):
                internals.pass_by_ddp(stack, module)

    def drop_own_autocast(self, stack: ExitStack) -> None:
        for module in self._given.modules():
            internals.pass_by_autocast(stack, module)

    def run(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> Any:
        checked(output := call(self._function or arguments[1], *arguments))
        return output
