"""The size of a large run's event data, and how long its tab takes to open. It needs Chromium on PATH.

The run is synthetic, but goes through the guard's own writers: 2,000 parameters, 1,000 modules and 100,000 steps of
which 1% are faults, with random norms, which compress worst, and a record for every column, as in a slow run.
"""

import json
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
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.history import RunHistory
from lightning_nanguard.core.trouble import Reading, Verdict
from lightning_nanguard.integration.loggers import LightningLoggers
from lightning_nanguard.reporting.activations import LayerValuesWriter
from lightning_nanguard.reporting.scalars import Scalars
from lightning_nanguard.reporting.timeline import Records, Timeline, column_width
from lightning_nanguard.runtime.layer_values import LayerValues

STEPS = 100_000
MODULES = [f"model.layers.{layer}.part{part}" for layer in range(100) for part in range(10)]
NAMES = [f"{module}.{kind}" for module in MODULES for kind in ("weight", "bias")]


def write_run():
    trainer, rng = common.make_trainer("cpu"), np.random.default_rng(0)
    loggers = LightningLoggers(trainer, Console(speaks=True))
    timeline, layers = Timeline(Records(loggers, "a", [], 0)), LayerValuesWriter(Records(loggers, "b", [], 0))
    scalars = Scalars(loggers, history := RunHistory(), scale=True, gradients=True)
    timeline.set_parameters(NAMES)
    scalars.set_parameters(NAMES)
    levels, weighed = rng.lognormal(-4, 1.5, len(NAMES)), 0
    for step in range(STEPS):
        reading = Reading(
            Verdict.HEALTHY,
            2 + 9 / (step + 1) ** 0.3 + rng.random() / 5,
            65536.0,
            1.0,
            (levels * rng.random(len(NAMES))).tolist(),
        )
        if step >= weighed:
            reading.weight_squares, weighed = (levels * (9 + rng.random(len(NAMES)))).tolist(), step + 250
        if faulty := rng.random() < 0.01:
            reading.verdict = Verdict.FAULT
            reading.gradients, weighed = dict.fromkeys(NAMES[: rng.integers(len(NAMES))], 1.0), 0
        history.count(reading.verdict, skipped=faulty)
        if faulty or step % 50 == 49:
            scalars.write(step, reading, lr_factor=1)
        timeline.add(step, reading)
        if step % 200 == 0:
            layers.write(
                LayerValues(step, MODULES, [torch.float16] * len(MODULES), rng.lognormal(0, 3, (len(MODULES), 2, 4)))
            )
        if (step + 1) % max(16, column_width(step)) == 0 or step == STEPS - 1:
            timeline.flush(status="running", totals=vars(history.stats))
    trainer.logger.finalize("success")
    return Path(trainer.logger.log_dir)


def wait_until_loaded(url):
    """Until TensorBoard has read the event file, which asks nothing of the plugin but its list of runs."""
    stamps = [None]
    while len(stamps) < 3 or not stamps[-1] or stamps[-1] != stamps[-2]:
        time.sleep(2)
        try:
            stamps.append(json.load(urllib.request.urlopen(f"{url}data/plugin/nanguard/runs")))
        except OSError:
            stamps.append(None)


def main():
    args = common.start(__doc__, port={"default": "6123"}, screenshot={})
    folder, url = write_run(), f"http://127.0.0.1:{args.port}/"
    size = sum(path.stat().st_size for path in folder.glob("events*"))
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--host", "127.0.0.1", "--port", args.port]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server, sync_playwright() as playwright:
        try:
            wait_until_loaded(url)
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.set_viewport_size({"width": 1440, "height": 900})
            page.goto(f"{url}#text")
            page.wait_for_timeout(3000)
            began = time.perf_counter()
            page.get_by_role("tab", name="NanGuard").click()
            page.frame_locator("iframe").locator("body[data-shown]").wait_for()
            seconds = time.perf_counter() - began
            if args.screenshot:
                page.screenshot(path=args.screenshot)
        finally:
            server.terminate()
    rows = [
        ["event data", f"{size / 1e6:.1f} MB"],
        ["from the first click on the tab until it is drawn", f"{seconds:.2f} s"],
    ]
    common.table(["2,000 parameters, 100,000 steps", "measured"], rows)


if __name__ == "__main__":
    main()
