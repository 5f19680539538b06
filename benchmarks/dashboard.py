"""The size of a large run's event data, and how long it and an overview take to open. It needs Chromium on PATH.

The runs are synthetic, but go through the guard's own writers. 1% of their steps are faults, their norms are random,
which compresses worst, and there is a record for every column and every fault, as in a slow run. The large one has
2,000 parameters, 1,000 modules and 100,000 steps. Each of the overview's 200 has 100 parameters and 10,000 steps.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import torch
from playwright.sync_api import sync_playwright

from benchmarks import common
from lightning_nanguard.adapters.lightning.loggers import loggers_of
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.trouble import Reading, Verdict
from lightning_nanguard.reporting.activations import LayerValuesWriter
from lightning_nanguard.reporting.columns import column_width
from lightning_nanguard.reporting.scalars import Scalars
from lightning_nanguard.reporting.timeline import Records, Timeline
from lightning_nanguard.runtime.layer_values import LayerValues

RUNS = 200


def write_run(steps, modules):
    trainer, rng = common.make_trainer("cpu"), np.random.default_rng(0)
    modules = [f"model.layers.{index // 10}.part{index % 10}" for index in range(modules)]
    names = [f"{module}.{kind}" for module in modules for kind in ("weight", "bias")]
    loggers = loggers_of(trainer, Console(speaks=True))
    scalars = Scalars(loggers, history := RunHistory(), scale=True, gradients=True)
    timeline, layers = (
        Timeline(Records(loggers, "a", [], 0), history, {}),
        LayerValuesWriter(Records(loggers, "b", [], 0)),
    )
    timeline.set_parameters(names)
    scalars.set_parameters(names)
    levels, weighed = rng.lognormal(-4, 1.5, len(names)), 0
    for step in range(steps):
        loss = 2 + 9 / (step + 1) ** 0.3 + rng.random() / 5
        reading, verdict = Reading(loss, 65536.0, 1.0, (levels * rng.random(len(names))).tolist()), Verdict.HEALTHY
        if step >= weighed:
            reading = reading._replace(weight_squares=(levels * (9 + rng.random(len(names)))).tolist())
            weighed = step + 250
        if faulty := rng.random() < 0.01:
            reading = reading._replace(gradients=dict.fromkeys(names[: rng.integers(len(names))], 1.0))
            verdict, weighed = Verdict.FAULT, 0
        history.count(step, verdict, skipped=faulty)
        if faulty or step % 50 == 49:
            scalars.write(step, reading, verdict, lr_factor=1)
        timeline.add(step, reading, verdict)
        if step % 200 == 0:
            values = rng.lognormal(0, 3, (len(modules), 2, 4))
            layers.write(LayerValues(step, modules, [torch.float16] * len(modules), values))
        if faulty or (step + 1) % max(16, column_width(step)) == 0 or step == steps - 1:
            timeline.flush("running")
    trainer.logger.finalize("success")
    return Path(trainer.logger.log_dir)


def copies_of(run):
    folder = Path(common.SCRATCH.name, "copies")
    for number in range(RUNS):
        shutil.copytree(run, folder / f"version_{number}", copy_function=os.link)
    return folder


def wait_until_loaded(url, runs):
    """Until TensorBoard has read the event files. This asks nothing of the plugin, whose caches stay cold."""
    seen = []
    while len(seen) < 3 or len(seen[-1]) < runs or seen[-1] != seen[-3]:
        time.sleep(2)
        with contextlib.suppress(OSError):
            names = json.load(urllib.request.urlopen(f"{url}data/runs"))
            query = f"{url}data/plugin/scalars/scalars?tag=nanguard/faults&run="
            seen.append([json.load(urllib.request.urlopen(query + name))[-1] for name in names])


def seconds_to_open(folder, runs, port, screenshot=None):
    """From the first click on the tab until it is drawn."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--host", "127.0.0.1", "--port", port]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, sync_playwright() as playwright:
        try:
            wait_until_loaded(url := f"http://127.0.0.1:{port}/", runs)
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_viewport_size({"width": 1440, "height": 900})
            page.goto(f"{url}#text")
            page.wait_for_timeout(3000)
            began = time.perf_counter()
            page.get_by_role("tab", name="NanGuard").click()
            (tab := page.frame_locator("iframe")).locator("body[data-shown]").wait_for()
            seconds = time.perf_counter() - began
            assert tab.locator("#run option").count() == 1 + runs
            if screenshot:
                page.screenshot(path=screenshot)
        finally:
            server.terminate()
    return seconds


def main():
    args = common.start(__doc__, port={"default": "6123"}, screenshot={})
    large = write_run(steps=100_000, modules=1000)
    size = sum(path.stat().st_size for path in large.glob("events*"))
    one = seconds_to_open(large, 1, args.port, args.screenshot)
    many = seconds_to_open(copies_of(write_run(steps=10_000, modules=50)), RUNS, args.port)
    rows = [
        ["event data of 2,000 parameters and 100,000 steps", f"{size / 1e6:.1f} MB"],
        ["from the first click on the tab until that run is drawn", f"{one:.2f} s"],
        [f"from the first click until the overview of {RUNS} runs is drawn", f"{many:.2f} s"],
    ]
    common.table(["the tab", "measured"], rows)


if __name__ == "__main__":
    main()
