"""The memory that the guard takes, and the time and memory of a diagnosis. It needs Linux."""

import itertools
import multiprocessing
import os
import re
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks import common
from lightning_nanguard import NanGuardCallback


def in_a_fresh_process(function, *args):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # So that freed tensors leave the resident set at once.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), common.quiet) as pool:
        result = pool.submit(function, *args)
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        return result.result()


def peak_since_last_call(device):
    if device == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return peak
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def per_step(model, batches, device, *callbacks):
    """The seconds and peak bytes of each step."""
    marks = []

    def mark(*args):
        marks.append((common.now(), peak_since_last_call(device)))

    marker = LambdaCallback(on_train_start=mark, on_train_batch_end=mark)
    common.make_trainer(device, *callbacks, marker).fit(model, iter(batches))
    return [(end - start, peak) for (start, _), (end, peak) in itertools.pairwise(marks)]


def gpt2_peak(device, guarded):
    model, batches = common.gpt2(rows=1, tokens=32)
    callbacks = [NanGuardCallback(max_snapshot_gb=0)] * guarded
    return max(peak for _, peak in per_step(model, batches[:4], device, *callbacks))


def diagnosis(device, phase):
    """A fault at step 10, which is diagnosed, and the normal steps before it."""
    model, batches = common.transformer(empty_at=[10] if phase == "forward" else [])
    if phase == "backward":
        gate = torch.ones(8, 1, 1, device=device)
        gate[5] = 0

        def root(module, inputs, output):
            return output + (output.square() * gate).sqrt() if model.global_step == 10 else output

        model.blocks[1].register_forward_hook(root)
    guard = NanGuardCallback()
    *normal, faulty = per_step(model, batches[:11], device, guard)[3:]
    cause = guard.incidents[0].cause
    assert (cause.phase, cause.rows) == (phase, (5,))
    return statistics.median(seconds for seconds, _ in normal), max(peak for _, peak in normal), *faulty


def main():
    device = common.start(__doc__).device
    plain, guarded = (in_a_fresh_process(gpt2_peak, device, flag) for flag in (False, True))
    more = guarded - plain
    rows = [
        [
            "GPT-2's peak memory, without snapshots",
            f"{more / 1e6:+.1f} MB on {plain / 1e6:,.0f} MB, {more / plain:+.2%}",
        ]
    ]
    for phase in ("forward", "backward"):
        step, _, seconds, _ = diagnosis(device, phase)
        _, usual_peak, _, peak = in_a_fresh_process(diagnosis, device, phase)
        memory = f"peak memory {(peak - usual_peak) / 1e6:+.0f} MB on {usual_peak / 1e6:.0f} MB"
        cost = f"{seconds / step - 1:.1f} steps' time; {memory}"
        rows.append([f"a diagnosis in the 3M transformer's {phase} pass", cost])
    common.table(["work", "measured"], rows)


if __name__ == "__main__":
    main()
