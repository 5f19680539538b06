"""What modules hold besides parameters and buffers: a carried hidden state, a running ratio, a flag, extra state."""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from lightning_nanguard.runtime import internals, optimizers, tensors
from lightning_nanguard.runtime.containers import SCALARS
from lightning_nanguard.runtime.state import TrainingState

_CONTAINERS = frozenset({list, tuple, dict, defaultdict, deque})
_ITEMS_FOLLOWED, _ITEMS_COPIED = 8, 1000
_BYTES_COPIED = 16 * 2**20
_ABSENT: Any = object()

Saved = dict[nn.Module, dict[str, Any]]
_EXTRA_STATE = "get_extra_state()"


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _parts(value: Any, depth: int = 2) -> list[Any]:
    """The value itself if it is a tensor or a container, and those within a short container."""
    if isinstance(value, Tensor):
        return [] if isinstance(value, nn.Parameter) else [value]
    if type(value) not in _CONTAINERS:
        return []
    is_followed = depth and len(value) <= _ITEMS_FOLLOWED
    return [value, *(part for item in (_items(value) if is_followed else ()) for part in _parts(item, depth - 1))]


def _tensors(value: Any) -> list[Tensor]:
    """Those among its parts, and those in the last item of a long container."""
    containers = (part for part in _parts(value) if not isinstance(part, Tensor))
    ends = [item for container in containers for item in islice(reversed(_items(container)), 1)]
    return [part for each in (value, *ends) for part in _parts(each) if isinstance(part, Tensor)]


def _is_data(value: Any) -> bool:
    kind = type(value)
    return kind in SCALARS or kind in _CONTAINERS or (isinstance(value, Tensor) and kind is not nn.Parameter)


def _is_nonfinite(value: Any) -> bool:
    if type(value) is float:
        return not math.isfinite(value)
    return bool(tensors.find_nonfinite(dict(enumerate(_tensors(value)))))


def _is_worth_copying(tensor: Tensor) -> bool:
    """One with a graph is the step's own result, which the next step replaces and does not edit."""
    return tensor.grad_fn is None and type(tensor) is Tensor and tensors.size_in_bytes(tensor) <= _BYTES_COPIED


class _Part:
    """A tensor or a container as it was. Of a long list only the length is kept."""

    __slots__ = ("contents", "mark", "value")

    def __init__(self, value: Any) -> None:
        self.value: Any = value
        if isinstance(value, Tensor):
            self.mark = internals.version(value)
            self.contents: Any = value.detach().clone() if _is_worth_copying(value) else None
        else:
            self.mark = len(value)
            self.contents = value.copy() if type(value) is not tuple and len(value) <= _ITEMS_COPIED else None

    def has_changed(self) -> bool:
        value, contents = self.value, self.contents
        if isinstance(value, Tensor):
            return internals.version(value) != self.mark
        is_same = contents is None or all(map(operator.is_, _items(value), _items(contents)))
        return len(value) != self.mark or not is_same

    def restore(self) -> None:
        value, contents = self.value, self.contents
        if isinstance(value, Tensor):
            if contents is not None:
                tensors.overwrite(value, contents)
        elif contents is not None:
            value.clear()
            (value.update if isinstance(value, dict) else value.extend)(contents)
        elif type(value) is list:
            del value[self.mark :]


class _Module:
    """One module's attributes as they were when the step began."""

    def __init__(self, module: nn.Module, ignored: frozenset[str]) -> None:
        self.module, self.table, self._ignored = module, vars(module), ignored
        self.has_extra_state = type(module).get_extra_state is not nn.Module.get_extra_state
        self._buffer_table = internals.buffer_table(module)
        self.set_by_steps: set[str] = set()
        self._values: dict[str, Any] = {}
        self._parts: dict[str, list[_Part]] = {}
        self._buffers: list[tuple[int, int]] = []
        self._extra_state: Any = None
        self._size, self._keys = 0, set[str]()
        self._captured: list[Any] | None = None
        """The value under each key."""

    def data(self) -> dict[str, Any]:
        if len(table := self.table) != self._size:
            self._size, self._keys, self._captured = len(table), table.keys() - self._ignored, None
        return {key: table[key] for key in self._keys if key in table and _is_data(table[key])}

    def _buffer_marks(self) -> list[tuple[int, int]]:
        buffers = self._buffer_table.values()
        return [(id(buffer), internals.version(buffer)) for buffer in buffers if buffer is not None]

    def _is_as_captured(self) -> bool:
        table = self.table
        if self._captured is None or len(table) != self._size:
            return False
        if not all(map(operator.is_, map(table.get, self._keys), self._captured)):
            return False
        return not self._parts or not any(map(_Part.has_changed, chain.from_iterable(self._parts.values())))

    def capture(self) -> None:
        if not self._is_as_captured():
            unchanged = {
                id(each.value): each for parts in self._parts.values() for each in parts if not each.has_changed()
            }
            self._values = self.data()
            self._captured = list(map(self.table.get, self._keys))
            self._parts = {
                key: [unchanged.get(id(part)) or _Part(part) for part in _parts(value)]
                for key, value in self._values.items()
                if type(value) not in SCALARS
            }
        self._buffers = self._buffer_marks() if self._buffer_table else []
        if self.has_extra_state:
            self._extra_state = optimizers.copy_state(self.module.get_extra_state(), _cloned)

    def changed(self) -> list[str]:
        if self._is_as_captured():
            return []
        before, parts = self._values, self._parts
        return [
            key
            for key, value in self.data().items()
            if value is not before.get(key, _ABSENT)
            or (key in parts and any(part.has_changed() for part in parts[key]))
        ]

    def restore(self, everything: bool) -> None:
        """A number or a flag may describe a tensor, as a cache's length does, so they go back together."""
        changed = self.changed()
        has_new_tensor = any(_tensors(self.table[key]) or _tensors(self._values.get(key)) for key in changed)
        if not (everything or has_new_tensor or self._buffers != self._buffer_marks()):
            changed = [key for key in changed if _is_nonfinite(self.table[key])]
        for key in changed:
            _put(self.table, key, self._values.get(key, _ABSENT))
            for part in self._parts.get(key, ()):
                part.restore()
        if self.has_extra_state:
            self.module.set_extra_state(optimizers.copy_state(self._extra_state, _cloned))


def _cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else value


def _put(table: dict[str, Any], key: str, value: Any) -> None:
    if value is _ABSENT:
        del table[key]
    else:
        table[key] = value


def _is_torchs(module: nn.Module) -> bool:
    return all(base.__module__.partition(".")[0] in ("torch", "builtins", "typing") for base in type(module).__mro__)


class Attributes:
    """Those of every module of a class that is not torch's own. A skip and a rollback both put them back.

    A step captures only the model itself, and the modules that steps were seen to change. To see that, the step after
    a refresh, a snapshot or a fault captures them all.
    """

    def __init__(self, training: TrainingState) -> None:
        self._training = training
        self._modules: dict[nn.Module, _Module] = {}
        self._watched: list[_Module] = []
        self._captured: list[_Module] = []
        self.refresh()

    def refresh(self) -> None:
        owners = (each for each in self._training.model.modules() if not (_is_torchs(each) or isinstance(each, Metric)))
        ignored = self._training.framework_attributes
        self._modules = {owner: self._modules.get(owner) or _Module(owner, ignored) for owner in owners}
        self._looks_at_all = True

    # Around a step

    def capture(self) -> None:
        self._captured = list(self._modules.values()) if self._looks_at_all else self._watched
        self._looks_at_all = False
        for each in self._captured:
            each.capture()

    def restore(self) -> None:
        """A module whose tensors the step left alone gets back only what turned non-finite."""
        for each in self._captured:
            each.restore(everything=False)

    def note_changes(self) -> None:
        """Call this as the step ends. What only hooks between steps set, such as the phase of training, is theirs."""
        for each in self._captured:
            if changed := each.changed():
                each.set_by_steps.update(changed)
        if self._captured is not self._watched:
            model, modules = self._training.model, self._modules.values()
            self._watched = [
                each for each in modules if each.set_by_steps or each.has_extra_state or each.module is model
            ]
        self._captured = []

    @contextmanager
    def set_aside(self, everything: bool = True) -> Iterator[None]:
        """Afterwards the attributes are as they are now: all of them, or those that the step has captured."""
        modules = self._modules if everything else [each.module for each in self._captured]
        present = [_Module(module, self._training.framework_attributes) for module in modules]
        for each in present:
            each.capture()
        try:
            yield
        finally:
            for each in present:
                each.restore(everything=True)

    # For a snapshot

    def save(self, keep: Callable[[Any], Any]) -> Saved:
        """`keep` copies a tensor."""
        saved: Saved = {}
        self._looks_at_all = True
        for module, each in self._modules.items():
            small = {key: value for key, value in each.data().items() if _is_small(value)}
            small |= {_EXTRA_STATE: module.get_extra_state()} if each.has_extra_state else {}
            saved[module] = {key: _copied(value, keep, key == _EXTRA_STATE) for key, value in small.items()}
        return saved

    def load(self, saved: Saved, revive: Callable[[Any], Any]) -> None:
        """Put back the flags and tensors that steps set, and what is not finite. Counters and growing lists go on."""
        captured = set(self._captured)
        for module, each in self._modules.items():
            if (before := saved.get(module)) is None:
                continue
            now, by_steps = each.data(), each.set_by_steps.union(each.changed() if each in captured else ())
            by_steps = {key for key in by_steps & now.keys() & before.keys() if not _has_grown(before[key], now[key])}
            if not any(_tensors(now[key]) for key in by_steps):
                by_steps = {key for key in by_steps if type(now[key]) is bool}
            for key in by_steps.union(key for key in now.keys() & before.keys() if _is_nonfinite(now[key])):
                each.table[key] = _copied(before[key], revive)
            if each.has_extra_state:
                module.set_extra_state(_copied(before[_EXTRA_STATE], revive, whole=True))

    def mend(self, saved: Saved, revive: Callable[[Any], Any]) -> None:
        """After a fault, take from a snapshot what has turned non-finite in a module that the step had not captured."""
        self._looks_at_all, captured = True, set(self._captured)
        for module, each in self._modules.items():
            if each in captured or (before := saved.get(module)) is None:
                continue
            for key, value in each.data().items():
                if value is not before.get(key) and _is_nonfinite(value) and _is_small(value):
                    earlier = _copied(before.get(key), revive)
                    is_mask = earlier is None and not any(map(tensors.has_nan, _tensors(value)))
                    if not is_mask and not _is_nonfinite(earlier):
                        _put(each.table, key, earlier if key in before else _ABSENT)
                        each.set_by_steps.add(key)


def _is_small(value: Any) -> bool:
    return all(
        tensors.size_in_bytes(part) <= _BYTES_COPIED if isinstance(part, Tensor) else len(part) <= _ITEMS_COPIED
        for part in _parts(value)
    )


def _has_grown(before: Any, now: Any) -> bool:
    return type(before) in _CONTAINERS and type(now) in _CONTAINERS and len(before) != len(now)


def _copied(value: Any, visit: Callable[[Any], Any], whole: bool = False) -> Any:
    """With `whole`, objects are copied too. Otherwise the copy refers to the same ones."""
    if whole:
        return optimizers.copy_state(value, visit)
    if type(value) not in _CONTAINERS:
        return visit(value)
    if isinstance(value, dict):
        (twin := value.copy()).update({key: _copied(item, visit) for key, item in value.items()})
        return twin
    items = [_copied(item, visit) for item in value]
    return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
