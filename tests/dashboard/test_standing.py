"""The verdict on each run, and the overview of them all."""

import re

import pytest

from tests.dashboard.runs import MARKUP
from tests.dashboard.server import expect, shows, wait_for

pytestmark = pytest.mark.xdist_group("dashboard")

VERDICTS = {
    "healthy": ("good", "Healthy 20 steps, 0 skipped, 0 faults, 0 overflows, 0 rollbacks", "finished"),
    "interrupted": ("good", "Healthy 15 steps", "interrupted"),
    "killed": ("bad", "In trouble since step 300 the last 8 steps were faults · 308 steps, 8 skipped", "silent since"),
    "warned": ("bad", "In trouble since step 19 NaN or Inf in net.4.weight", "finished"),
    "monitored": ("bad", "In trouble since step 19 NaN or Inf in net.4.weight", "finished"),
    "skips": ("bad", "In trouble since step 20 the last 12 steps were skipped", "finished"),
    "crashed": ("bad", f"Ended by an exception after step 14 ZeroDivisionError: {re.escape(MARKUP)}", "failed"),
    "stuck": ("bad", r"In trouble since step 30 the loss rose .* is still at 1e\+08", "finished"),
    "frequent": ("bad", "In trouble since step 0 30 of the last 100 steps were faults", "finished"),
    "halted": ("bad", "Halted at step 64 65 steps, 3 skipped", "halted .*; resumed in resumed"),
    "resumed": ("fair", "Occasional faults; the last at step 64 90 steps", "finished"),
    "troubled": ("fair", "Recovered; last trouble at step 221 300 steps, .* 3 faults, [1-9].* 1 rollback", "finished"),
    "version 1": ("bad", "In trouble since step 2 3 of the last 12 steps were faults", "finished"),
    "validated": ("fair", "4 faults in evaluation 40 steps, 0 skipped, 0 faults, .* 4 evaluation faults", "finished"),
    "tested": ("fair", "2 faults in evaluation", "finished"),
    "trained and tested": ("fair", "2 faults in evaluation 20 steps", "finished"),
    "layers alone": ("unknown", "Layer values only", "last wrote"),
}


@pytest.mark.parametrize("run", VERDICTS)
def test_the_verdict_and_the_status(url, open_tab, run):
    (level, verdict, status), tab = VERDICTS[run], open_tab(url, run=run)
    expect(tab.locator("#verdict")).to_have_text(re.compile(f"^{verdict}"))
    expect(tab.locator("#verdict")).to_have_class(level)
    expect(tab.locator("#status")).to_have_text(re.compile(f"^{status}"))


def test_the_overview_lists_the_worst_first_with_their_causes(url, logdir, open_tab):
    shows(tab := open_tab(url), "overview")
    rows = tab.locator("tbody tr")
    expect(rows).to_have_count(len(list(logdir.iterdir())))
    levels = rows.locator("td:first-of-type").evaluate_all("cells => cells.map((cell) => cell.className)")
    assert levels == sorted(levels, key=["bad", "fair", "good", "unknown"].index)
    expect(tab.locator("img")).to_have_count(0)

    tab.locator("#search").fill("KILL")
    cells = [re.compile(text) for text in ("In trouble", "silent since", "^step 300$", "log in module gate")]
    expect(rows.locator("td")).to_have_text(cells)
    rows.locator("a").press("Enter")
    shows(tab, "killed 0-308")
    tab.locator("#all").click()
    shows(tab, "overview")


def test_trouble_without_an_incident_has_a_first_step_too(url):
    firsts = {run["name"]: run["first_trouble"] for run in wait_for(url, "runs")}
    assert [firsts[run] for run in ("healthy", "skips", "stuck", "monitored", "resumed")] == [None, 20, 30, 19, 3]


def test_an_unknown_run_in_the_address_is_named(url, open_tab, page):
    shows(tab := open_tab(url), "overview")
    page.goto(f"{url}#nanguard&nanguard.run=gone")
    expect(tab.locator("#notice")).to_contain_text("no run named gone")
    expect(tab.locator("#overview")).to_be_visible()
