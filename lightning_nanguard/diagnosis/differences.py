"""Says how a replay that came out finite differed from the step that it repeats."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lightning_nanguard.core import wording
from lightning_nanguard.diagnosis.replay.mode import Interruption, ReplayMode
from lightning_nanguard.diagnosis.replay.replayer import Replayer
from lightning_nanguard.runtime import internals, rngs, state
from lightning_nanguard.runtime.micro_batches import MicroBatch


def explain(replayer: Replayer, micro_batches: Sequence[MicroBatch], tries_compiled: bool) -> str:
    """With `tries_compiled`, the step is run once more with compilation left on."""
    modules = dict(state.named_modules(replayer.state.model))
    compiled = [wording.module_name(name) for name, module in modules.items() if internals.is_compiled(module)]
    differences = []
    try:
        fails_compiled = tries_compiled and any(_fails_compiled(replayer, each) for each in micro_batches)
    except (Exception, Interruption):
        fails_compiled = tries_compiled = False
    if fails_compiled:
        what = wording.listing(compiled) or "what it calls"
        return (
            f"the step is finite in eager mode, and fails only when {what} may run compiled. Try"
            ' `torch.compile(..., backend="aot_eager")` to see whether the generated kernels are to blame'
        )
    if compiled and not tries_compiled:
        differences.append(f"the step ran compiled ({wording.listing(compiled)}), and the replay did not")
    if replayer.state.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled():
        differences.append("kernels on this device need not be deterministic")
    if rngs.has_cudnn_dropout(replayer.state.model, replayer.state.device):
        differences.append("cuDNN draws an RNN's dropout from a state that cannot be put back")
    differences.append("a replay runs no hooks, and meets the attributes as the step left them")
    also = ", both eager and compiled" if compiled and tries_compiled else ""
    return f"the replay was finite{also}. What differs: {'; '.join(differences)}"


def _fails_compiled(replayer: Replayer, micro_batch: MicroBatch) -> bool:
    mode = ReplayMode()
    if replayer.run(micro_batch, mode).failure is not None:
        return False
    return replace(replayer, compiled=True).run(micro_batch, mode).failure is not None
