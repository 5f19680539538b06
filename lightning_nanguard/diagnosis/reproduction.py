"""`reproduction.pt`: a faulty step with all that it takes to replay it in another process."""

from contextlib import suppress
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from lightning_nanguard.core import files, wording
from lightning_nanguard.core.formats import incidents
from lightning_nanguard.core.trouble import Position
from lightning_nanguard.diagnosis.replay.mode import Interruption
from lightning_nanguard.diagnosis.replay.packing import pack, unpack
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime import containers, internals, precision, tensors
from lightning_nanguard.runtime.micro_batches import MicroBatch
from lightning_nanguard.runtime.rngs import RngState

FORMAT = "nanguard-reproduction"
VERSION = 2
MAX_FROZEN_BYTES = 100_000_000
"""Frozen weights that together pass this are left out. The user has them, and a checksum shows that."""
_DtypeName = Literal["fp16", "bf16", "fp32", "fp64"]


class LeftOut(BaseModel):
    """What is known about a frozen weight that was not stored."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    shape: list[int]
    dtype: torch.dtype
    checksum: int


class Reproduction(BaseModel):
    """The stored keys. `batch`, `arguments` and `rng` are packed."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    position: Position
    rank: int = 0
    growth: str = ""
    batch: Any
    arguments: Any
    iterated: bool = False
    rng: Any
    device: str = "cpu"
    autocast: _DtypeName | None = None
    default_dtype: _DtypeName = "fp32"
    loss_factor: float = 1.0
    weights: dict[str, Tensor]
    left_out: dict[str, LeftOut] = {}
    buffers: dict[str, Tensor] = {}
    frozen: list[str] = []
    evaluating: list[str] = []
    in_float32: list[str] = []

    def micro_batch(self, device: torch.device) -> MicroBatch:
        rng = RngState(*unpack(self.rng, torch.device("cpu")))
        if self.device != device.type:
            rng.device, rng.held = None, []
        return MicroBatch(self.position, unpack(self.batch, device), unpack(self.arguments, device), self.iterated, rng)


def by_plain_name(named: Any) -> dict[str, Any]:
    """By the names that they have when no part of the model is compiled."""
    return {internals.uncompiled_name(name): item for name, item in dict(named).items()}


def needs_text(replayer: Replayer, micro_batch: MicroBatch) -> bool:
    """Whether the step no longer fails in the same way once its batch's strings are empty."""
    batch = micro_batch.batch
    if all(isinstance(leaf, Tensor) for _, leaf in containers.leaves(batch)):
        return False
    with suppress(Exception, Interruption):
        blank = unpack(pack(batch, replayer.state.device.type, keeps_text=False), replayer.state.device)
        return not replayer.fails(micro_batch, blank)
    return True


def describe_step(
    replayer: Replayer, micro_batch: MicroBatch, rank: int, growth: str, keeps_text: bool
) -> dict[str, Any]:
    """All that a reproduction holds besides the weights, which are the same on every rank."""
    assert micro_batch.rng is not None
    modules = by_plain_name(replayer.state.model.named_modules())
    with replayer.rewound(micro_batch):
        buffers = {name: pack(each.detach()) for name, each in by_plain_name(replayer.state.buffers()).items()}
        weights = by_plain_name(replayer.state.model.named_parameters())
        frozen = [name for name, weight in weights.items() if not weight.requires_grad]
    rng = micro_batch.rng
    return {
        "format": FORMAT,
        "version": VERSION,
        "position": micro_batch.position._asdict(),
        "rank": rank,
        "growth": growth,
        "batch": pack(micro_batch.batch, replayer.state.device.type, keeps_text),
        "arguments": pack(micro_batch.arguments, replayer.state.device.type),
        "iterated": micro_batch.iterated,
        "rng": pack([rng.python, rng.numpy, rng.cpu, rng.device, rng.held]),
        "device": replayer.state.device.type,
        "autocast": tensors.DTYPE_NAMES.get(replayer.runner.autocast_dtype),  # type: ignore[arg-type]
        "default_dtype": tensors.DTYPE_NAMES[replayer.runner.default_dtype],
        "loss_factor": replayer.loss_factor,
        "buffers": buffers,
        "frozen": frozen,
        "evaluating": [name for name, module in modules.items() if not module.training],
        "in_float32": [name for name, module in modules.items() if precision.runs_in_float32(module)],
    }


def save(path: str, step: dict[str, Any], model: nn.Module) -> None:
    weights = {name: weight.detach() for name, weight in by_plain_name(model.named_parameters()).items()}
    frozen = {name: weights[name] for name in step["frozen"]}
    left_out = {}
    if sum(map(tensors.size_in_bytes, frozen.values())) > MAX_FROZEN_BYTES:
        for (name, weight), checksum in zip(frozen.items(), tensors.checksums(list(frozen.values())), strict=True):
            left_out[name] = {"shape": list(weight.shape), "dtype": weight.dtype, "checksum": checksum}
            del weights[name]
    try:
        with files.opened(path, "wb") as file:
            torch.save(step | {"weights": weights, "left_out": left_out}, file)
    except BaseException:
        with suppress(OSError):
            files.remove(path)
        raise


def _path_in(folder: str) -> str:
    incident = incidents.read(folder)
    if files.exists(path := incident._reproduction or files.join(folder, incidents.REPRODUCTION)):
        return path
    if incident._reproduction:
        raise ValueError(
            f"the reproduction of {folder} is no longer at {path}. If it has moved, pass that file itself."
        )
    raise ValueError(
        f"{folder} holds no reproduction (its phase is {incident.cause.phase}). By default only the first fault keeps"
        " one, if the guard has a `dirpath` or a trainer that saves, and the step needs no text from its batch;"
        " see `save_reproductions`. None is kept for a fault that lies in the optimizer or in sharded weights."
    )


def load(folder: str) -> Reproduction:
    """From an incident's folder, or from the file itself."""
    path = folder if folder.endswith(".pt") else _path_in(folder)
    try:
        with files.opened(path, "rb") as file:
            saved: dict[str, Any] = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"{path} is cut short, or was not written by NanGuard ({type(error).__name__})") from None
    incidents.check_format(saved, FORMAT, VERSION, path)
    try:
        return Reproduction.model_validate(saved)
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({wording.error_summary(error)})") from None
