"""The one way to stand in for a method, and the list of all that this package stands in for.

A patch is on one object, and lasts no longer than the run. Besides those in `PATCHED`, it

- puts a tap between a loader's sampler and its iterator, and on that iterator's next batch (`data/tracking.py`),
- stands in front of the signal handlers, so that they wait for a whole state (`signals.py`),
- watches `GradScaler.scale` until a plain loop's first step (`adapters/plain/misuse.py`), and
- swaps the code objects of the user's functions while it tests an edit (`diagnosis/repairs/source_file.py`).
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any, Self

import torch

Wrapper = Callable[..., Any]
"""Gets the original method, and then the call's arguments."""

PATCHED = {
    "to keep a step's batch and catch its exceptions": "training_step compute_loss backward",
    "to do so outside training": "validation_step test_step predict_step",
    "to judge an update after every hook, and leave it out": "_clip_gradients clip_grad_norm_ optimizer_step step",
    "to take a step again with other samples": "run on_train_batch_end",
    "to know a batch's samples": "process_dataloader convert_input batch_to_device _get_iterator",
    "to do so under Hugging Face's Trainer": "get_train_dataloader get_resumed_dataloader",
    "to see that Trainer's run and steps end": "train _maybe_log_save_evaluate",
    "to keep the guard's state in its checkpoints": "_save_optimizer_and_scheduler _load_optimizer_and_scheduler",
    "to see each value that is logged outside training": "log",
    "to show the cut of the learning rate to loggers, and hide it from checkpoints": "get_last_lr state_dict",
    "to hide it from a callback that unfreezes layers": "on_train_epoch_start",
    "to keep bad state out of checkpoints": "save_checkpoint _remove_checkpoint _link_checkpoint",
    "to know which saver is saving": "on_train_epoch_end on_validation_end",
    "to have the last word on a fit": "on_train_end on_exception",
    "to run a module in fp32": "forward",
    "to cut a replay or a scan off from the run": "print unscale_ update dispatch update_lr_schedulers",
}
"""What no hook can do, and the methods that it takes."""

_NAMES = {"__getstate__", *(name for names in PATCHED.values() for name in names.split())}
_ABSENT = object()


def patch(stack: ExitStack, owner: object, wrapper: Wrapper, *names: str) -> None:
    """Send the calls of these methods to `wrapper`, until `stack` is closed."""
    for name in names:
        assert name in _NAMES, f"`{name}` is not listed in `PATCHED`"
        stack.enter_context(Patch(owner, name, wrapper))


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def around_compiled_code(wrapper: Wrapper) -> Wrapper:
    """Dynamo leaves `wrapper` itself alone, and still compiles what it calls."""
    if isinstance(wrapper, MethodType):  # torch 2.6 sets an attribute on what it is given.
        return MethodType(around_compiled_code(wrapper.__func__), wrapper.__self__)
    return torch.compiler.disable(wrapper, recursive=False)  # type: ignore[no-any-return]


@contextmanager
def restored(owner: object, **values: Any) -> Iterator[None]:
    """Set some attributes, and afterwards put back all of them, whoever changed them."""
    saved = vars(owner).copy()
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(saved)


class Patch:
    """Sends the calls of `owner.name` to `wrapper`, which gets the original as its first argument.

    Patches come off in any order, even from under someone else's. A copy or a pickle of `owner` has none of them.
    """

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self.original = getattr(owner, name)
        self.__wrapped__ = self.original
        if name.endswith("_step"):  # To find a step's arguments, Lightning looks through one wrapper and no more.
            self.__wrapped__ = getattr(self.original, "__wrapped__", self.original)
        self.wrapper: Callable[..., Any] | None = wrapper
        self.covered = vars(owner).get(name, _ABSENT)
        """What the instance itself held under the name."""
        self._table, self._name = vars(owner), name
        self._table[name] = self
        self._hiding = None if name == "__getstate__" else Patch(owner, "__getstate__", without_patches)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.wrapper is None:
            return self.original(*args, **kwargs)
        return self.wrapper(self.original, *args, **kwargs)

    def remove(self) -> None:
        self.wrapper = None
        while isinstance(top := self._table.get(self._name), Patch) and top.wrapper is None:
            if top.covered is _ABSENT:
                del self._table[self._name]
            else:
                self._table[self._name] = top.covered
        if self._hiding is not None:
            self._hiding.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.remove()

    def __getattr__(self, name: str) -> Any:
        """Others mark and inspect methods: a scheduler does so with `Optimizer.step`."""
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """For an owner that copies its attributes without asking `__getstate__`."""
        return operator.getitem, ([self.original], 0)


def without_patches(get_attributes: Callable[[], Any]) -> Any:
    """Wraps a method that returns an object's attributes."""
    attributes = get_attributes()
    if not isinstance(attributes, dict):
        return attributes
    plain = {}
    for name, value in attributes.items():
        while isinstance(value, Patch):
            value = value.covered
        if value is not _ABSENT:
            plain[name] = value
    return plain


def is_patched(owner: object, name: str, wrapper: Callable[..., Any]) -> bool:
    """Whether `wrapper`, or a `partial` of it, is the outermost patch."""
    top = vars(owner).get(name)
    return isinstance(top, Patch) and getattr(top.wrapper, "func", top.wrapper) is wrapper
