"""Says how a replay that came out finite differed from the step that it repeats."""

from collections.abc import Sequence

import torch

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.replay.mode import Deadline, Interruption, ReplayMode
from lightning_nanguard.diagnosis.replay.replayer import Replayer, Variation
from lightning_nanguard.runtime import internals, rngs, state
from lightning_nanguard.runtime.micro_batches import MicroBatch


def explain(replayer: Replayer, micro_batches: Sequence[MicroBatch], deadline: Deadline | None) -> str:
    """With a `deadline`, the step is run once more with compilation left on."""
    try:
        return _explain(replayer, micro_batches, deadline)
    except (Exception, Interruption):
        return _explain(replayer, micro_batches, None)


def _explain(replayer: Replayer, micro_batches: Sequence[MicroBatch], deadline: Deadline | None) -> str:
    modules = dict(state.named_modules(replayer.model))
    compiled = [wording.module_name(name) for name, module in modules.items() if internals.is_compiled(module)]
    differences = []
    if deadline is not None and any(_fails_compiled(replayer, each, deadline) for each in micro_batches):
        what = wording.listing(compiled) or "what it calls"
        return (
            f"the step is finite in eager mode, and fails only when {what} may run compiled. Try"
            ' `torch.compile(..., backend="aot_eager")` to see whether the generated kernels are to blame'
        )
    if compiled and deadline is None:
        differences.append(f"the step ran compiled ({wording.listing(compiled)}), and the replay did not")
    if replayer.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
        differences.append("kernels on this device need not be deterministic")
    if rngs.has_cudnn_dropout(replayer.model, replayer.device):
        differences.append("cuDNN draws an RNN's dropout from a state that cannot be put back")
    differences.append("a replay runs no hooks, and meets the attributes as the step left them")
    also = ", both eager and compiled" if compiled and deadline is not None else ""
    return f"the replay was finite{also}. What differs: {'; '.join(differences)}"


def _fails_compiled(replayer: Replayer, micro_batch: MicroBatch, deadline: Deadline) -> bool:
    mode = ReplayMode(deadline)
    if replayer.run(micro_batch, mode).failure is not None:
        return False
    return replayer.run(micro_batch, mode, Variation(compiled=True)).failure is not None
