"""Calls the user's step outside the loop, for a replay."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from lightning_nanguard.core.records import Stage
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.runtime import fsdp_internals, higher_order_internals, precision
from lightning_nanguard.runtime.patching import Wrapper, nothing, patch, without_patches
from lightning_nanguard.runtime.state import TrainingState


def hold_scheduler(stack: ExitStack, scheduler: object) -> None:
    patch(stack, scheduler, nothing, "step")
    patch(stack, scheduler, without_patches, "state_dict")  # Its state is its attributes.


def only_closure(original: Wrapper, *args: Any, closure: Any = None, **kwargs: Any) -> Any:
    return (closure or next((argument for argument in args[-1:] if callable(argument)), nothing))()


def loss_in(output: Any) -> Any:
    return output.get("loss") if hasattr(output, "get") else output[0] if isinstance(output, tuple) else output


class StepRunner:
    """An adapter says in `run` how to call the step, and in `detach` what else to cut it off from."""

    stage: Stage = "train"
    automatic = True
    """Whether the loop calls backward and the optimizer, and not the user's step."""
    has_synchronized = False
    """Whether the last step that it ran asked for a logged value to be reduced over the ranks."""
    last_was_altered = False
    """Whether that had another batch, precision or seed than the loop's."""
    autocast_dtype: torch.dtype | None = None

    def __init__(self, state: TrainingState, sharded: bool = False) -> None:
        self.state, self.sharded = state, sharded
        self.default_dtype = torch.get_default_dtype()

    @property
    def may_replay(self) -> bool:
        """A test or predict step often writes its results out, so it is never called again."""
        return self.stage in ("train", "validate")

    @contextmanager
    def detached(self, position: Position) -> Iterator[None]:
        """Within this the loop reports `position`, and the step reaches no logger, optimizer or scheduler."""
        with ExitStack() as stack:
            for optimizer in self.state.optimizers:
                patch(stack, optimizer, only_closure, "step")
            for scheduler in self.state.schedulers:
                hold_scheduler(stack, scheduler)
            if self.state.scaler is not None:
                patch(stack, self.state.scaler, nothing, "unscale_", "step", "update")
            for op, plain in higher_order_internals.plain_versions():
                patch(stack, op, plain, "dispatch")
            if self.sharded:
                stack.push(lambda kind, *_: None if kind is None else fsdp_internals.abandon_step(self.state.wrapped))
            if self.stage == "train":
                stack.enter_context(torch.enable_grad())
            self.detach(stack, position)
            yield

    def detach(self, stack: ExitStack, position: Position) -> None:
        pass

    def forward_context(self) -> AbstractContextManager[Any]:
        """The run's precision."""
        return self.in_precision(self.autocast_dtype)

    @contextmanager
    def in_precision(self, dtype: torch.dtype | None) -> Iterator[None]:
        torch.clear_autocast_cache()  # Or the casts of the weights would belong to an earlier graph.
        autocast = torch.autocast(self.state.device.type, dtype, enabled=dtype is not None, cache_enabled=False)
        with precision.default_dtype(self.default_dtype), autocast:
            yield

    def drop_own_autocast(self, stack: ExitStack) -> None:
        """For a replay in another precision: turn off any that lies within the step."""

    def run(self, arguments: tuple[Any, ...], backward: Callable[..., None]) -> Any:
        """Call the step. Its manual backward passes go to `backward`. Outside training, return its results."""
        raise NotImplementedError

    def before_backward(self, loss: Tensor) -> None:
        """Call the user's own hook."""

    def after_backward(self) -> None:
        """Call the user's own hooks, up to the optimizer's."""
