"""Drives a real TensorBoard over the logs of real runs, in headless Chromium."""

import contextlib
import io
import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger

from lightning_nanguard import ActivationMonitor, NanGuardCallback, TrainingHaltedError
from lightning_nanguard.core.console import Console
from lightning_nanguard.core.formats import events
from lightning_nanguard.integration.loggers import LightningLoggers
from lightning_nanguard.reporting import timeline
from tests.helpers import Gate, Model, Sabotage, amp, fit, guarded, make_batches

pytestmark = pytest.mark.xdist_group("dashboard")
MARKUP = "<img src=x onerror=alert(1)>"


def board(folder, name):
    return {"logger": TensorBoardLogger(folder, name="", version=name), "default_root_dir": folder}


def damaged_records():
    header = {"kind": "layers", "fit": "x", "lineage": [], "first_step": 0, "started": 0.0, "number": 0, "step": 0}
    whole = events.encode(events.Record(header, {"layers": np.ones((2, 8), np.uint16)}))
    pickled = io.BytesIO()
    np.savez(pickled, header=np.array([object()]))
    misshapen = events.encode(events.Record(header, {"layers": np.ones(3)}))
    return [b"", whole[:50], pickled.getvalue(), misshapen, events.encode(events.Record(header | {"step": "7"}, {}))]


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    guarded(Model(), make_batches(20), **board(folder, "healthy"))
    fit(Model(), make_batches(5), ActivationMonitor(), **board(folder, "layers alone"))

    class Named(Model):
        def loss(self, batch):
            return getattr(self, MARKUP)(self.net(batch[0]), batch[2]).square().mean()

    model = Named()
    model.add_module(MARKUP, Gate())
    callbacks = [Sabotage([220]), ActivationMonitor(every_n_steps=10)]
    guarded(model, make_batches(300, {50: "forward"}), *callbacks, plugins=[amp(2.0**18)], **board(folder, "troubled"))

    with pytest.raises(TrainingHaltedError) as raised:
        guarded(
            Model(), make_batches(60, {30: "input"}), guard={"action": "halt", "patience": 1}, **board(folder, "halted")
        )
    guarded(Model(), make_batches(60), ckpt_path=raised.value.checkpoint_path, **board(folder, "resumed"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "_FLUSH_STEPS", 2)  # More records than TensorBoard would keep under one tag.
        guarded(Model(), make_batches(600, dict.fromkeys(range(5, 600, 10), "input")), **board(folder, "many records"))

    trainer = fit(Model(), make_batches(5), NanGuardCallback(), **board(folder, "damaged"))
    for number, data in enumerate(damaged_records()):
        LightningLoggers(trainer, Console(speaks=True)).record(events.tag("x", number), data, number)
    trainer.logger.finalize("success")
    return folder


@contextlib.contextmanager
def tensorboard(logdir, *flags):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logdir, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([*command, "--reload_interval", "1", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+/", line)))
        finally:
            server.terminate()


def wait_for(url, route, is_ready):
    for _ in range(300):
        with (
            contextlib.suppress(urllib.error.HTTPError),
            urllib.request.urlopen(f"{url}data/plugin/nanguard/{route}") as reply,
        ):
            if is_ready(body := json.load(reply)):
                return body
        time.sleep(0.1)
    raise TimeoutError(route)


@pytest.fixture(scope="module")
def url(logdir):
    with tensorboard(logdir) as address:
        wait_for(address, "runs", lambda runs: len(runs) == 7)
        yield address


@pytest.fixture(scope="module")
def browser():
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the tab's tests need Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


def expect(locator):
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=30_000)
    return api.expect(locator)


@pytest.fixture
def open_tab(browser):
    """Opens the tab, and afterwards checks that it raised no error and fetched nothing from elsewhere."""
    problems, pages = [], []

    def open_tab(url, run=None, **options):
        pages.append(page := browser.new_page(viewport={"width": 1400, "height": 900}, **options))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on(
            "request", lambda request: request.url.startswith((url, "blob:", "data:")) or problems.append(request.url)
        )
        page.goto(f"{url}#nanguard")
        tab = page.frame_locator("iframe")
        if run is not None:
            expect(tab.locator("body")).to_have_attribute("data-shown", re.compile("."))
            tab.locator("#run").select_option(run)
            expect(tab.locator("body")).to_have_attribute("data-shown", re.compile(f"^{run} "))
        return tab

    yield open_tab
    for page in pages:
        page.close()
    assert not problems


def test_the_verdict_of_each_run(url, open_tab):
    tab = open_tab(url, "healthy")
    for run, verdict in {
        "healthy": "Healthy 20 steps, 0 skipped, 0 faults, 0 routine overflows, 0 rollbacks",
        "troubled": re.compile(r"Recovered; last trouble at step 221 300 steps, .* 2 faults, [1-9].* 1 rollback"),
        "halted": "Halted at step 30 31 steps, 1 skipped, 1 fault, 0 routine overflows, 0 rollbacks",
        "layers alone": re.compile("Layer values only"),
    }.items():
        tab.locator("#run").select_option(run)
        expect(tab.locator("#verdict")).to_have_text(verdict)


def test_a_click_on_an_incident_moves_to_its_step_and_opens_the_report_as_text(url, open_tab):
    tab = open_tab(url, "troubled")
    tab.locator(".incident").first.click()
    expect(tab.locator("body")).to_have_attribute("data-shown", "troubled 10-90 grad_norm")
    expect(tab.locator("#report pre")).to_contain_text(f"`log` in module `{MARKUP}`")
    expect(tab.locator("#report pre")).to_contain_text("shift = gate[:, :1].log()")
    expect(tab.locator("img")).to_have_count(0)


def test_the_heat_map_switches_filters_zooms_and_answers_to_the_pointer(url, open_tab):
    tab = open_tab(url, "troubled")
    heat, tooltip = tab.locator("#heat"), tab.locator("#tooltip")
    width = heat.bounding_box()["width"] - 230 - 16

    def at(step):
        return {"x": 230 + width * (step + 0.5) / 300, "y": 10}

    for channel, text in {"nonfinite": "net.0.weight: 100%", "grad_norm": "net.0.weight: not finite"}.items():
        tab.locator("#channel").select_option(channel)
        expect(tab.locator("body")).to_have_attribute("data-shown", f"troubled 0-300 {channel}")
        heat.hover(position=at(50))
        expect(tooltip).to_have_text(re.compile(f"^{text}\nstep 50\n.*1 . fault$", re.S))

    tab.locator("#filter").fill("NET.4")
    for channel, text in {"weight_norm": r"net\.4\.weight: [\d.]+\n", "output_headroom": r"net\.4: [\d,]+.\n"}.items():
        tab.locator("#channel").select_option(channel)
        expect(tab.locator("body")).to_have_attribute("data-shown", f"troubled 0-300 {channel}")
        heat.hover(position=at(100))
        expect(tooltip).to_have_text(re.compile(f"^{text}step 100"))

    heat.drag_to(heat, source_position=at(200), target_position=at(239))
    expect(tab.locator("body")).to_have_attribute("data-shown", re.compile("troubled 200-240"))
    tab.locator("#reset").click()
    expect(tab.locator("body")).to_have_attribute("data-shown", re.compile("troubled 0-300"))


def test_a_resumed_run_continues_the_one_that_it_came_from(url, open_tab):
    tab = open_tab(url, "resumed")
    expect(tab.locator("body")).to_have_attribute("data-shown", "resumed 0-60 grad_norm")
    expect(tab.locator(".incident")).to_contain_text("Step 30")
    view = wait_for(url, "view?run=resumed", bool)
    assert [step for step, bounds in enumerate(view["loss"]) if bounds is None] == [30]
    assert view["marks"]["halt"][30] == 1


def test_damaged_records_are_left_out_and_counted(url, open_tab):
    tab = open_tab(url, "damaged")
    expect(tab.locator("#notice")).to_have_text("Left out 5 damaged records.")
    expect(tab.locator("#verdict")).to_contain_text("Healthy 5 steps")


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(48, 48, 48)")])
def test_it_follows_tensorboards_theme(url, open_tab, scheme, background):
    expect(open_tab(url, "healthy", color_scheme=scheme).locator("body")).to_have_css("background-color", background)


@pytest.mark.parametrize("fast", ["true", "false"])
def test_no_fault_is_lost_to_sampling(logdir, fast):
    with tensorboard(logdir / "many records", "--load_fast", fast) as address:
        view = wait_for(address, "view?run=.&width=7", lambda view: view["verdict"]["totals"].startswith("600 steps"))
        assert sum(view["marks"]["fault"]) == 60
        view = wait_for(address, "view?run=.", bool)
        assert np.flatnonzero(view["marks"]["fault"]).tolist() == list(range(5, 600, 10))


def test_it_says_what_to_do_without_data_and_then_follows_a_live_run(tmp_path, open_tab, monkeypatch):
    def look(trainer, *args):
        if trainer.global_step in (10, 20):
            expect(tab.locator("#verdict")).to_contain_text(f"Healthy {trainer.global_step} steps")

    monkeypatch.setattr(timeline, "_FLUSH_STEPS", 10)
    with tensorboard(tmp_path) as address:
        tab = open_tab(address)
        expect(tab.locator("#empty")).to_be_visible()
        expect(tab.locator("#empty")).to_contain_text("callbacks=[NanGuardCallback()]")
        fit(
            Model(),
            make_batches(21),
            NanGuardCallback(),
            LambdaCallback(on_train_batch_start=look),
            **board(tmp_path, "live"),
        )
        expect(tab.locator("#empty")).to_be_hidden()
