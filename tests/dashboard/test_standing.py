"""The verdict on each run, and the overview of them all."""

import re

import pytest

from tests.dashboard.runs import LONG
from tests.dashboard.server import expect, shows, wait_for

pytestmark = pytest.mark.xdist_group("dashboard")

VERDICTS = {
    "healthy": (
        "good",
        "No faults the loss went .* 20 steps, 0 skipped, 0 faults, 0 overflows, 0 rollbacks",
        "finished",
    ),
    "interrupted": ("good", "No faults .* 15 steps", "interrupted"),
    "killed": ("fair", "Stopped writing after step 307 308 steps, 8 skipped", "silent since"),
    "warned": ("bad", "In trouble since step 19 NaN or Inf in net.4.weight", "finished"),
    "monitored": ("bad", "In trouble since step 19 NaN or Inf in net.4.weight", "finished"),
    f"{LONG} 10 warn": ("bad", r"In trouble since step \d+ the loss has risen from", "finished"),
    f"{LONG} 10 rollback": ("fair", "Restored at step 197 the loss was not seen to regain its level", "finished"),
    "crashed": ("bad", r"Ended by an exception after step 14 ZeroDivisionError at runs.py:\d+", "failed"),
    "configure_optimizers": ("bad", "Ended by an exception ZeroDivisionError", "failed"),
    "validation_step": ("bad", "Ended by an exception ZeroDivisionError", "failed"),
    "test_step": ("bad", "Ended by an exception after step 19 ZeroDivisionError.*test", "failed"),
    "left halted": ("bad", "Halted at step 64 the last 2 steps were faults", "halted"),
    "halted": ("unknown", "Halted at step 64", "halted .*; resumed in resumed"),
    "resumed": ("fair", "Recovered .* 90 steps", "finished"),
    "troubled": ("fair", "Recovered .* before step 221 · 300 steps, .* 3 faults, [1-9].* 1 rollback", "finished"),
    "version 1": ("fair", "Restored at step 9 .* 12 steps, 3 skipped", "finished"),
    "version 2": ("fair", "Restored at step 9 .* 12 steps, 3 skipped", "finished"),
    "validated": ("fair", "4 faults in evaluation 40 steps, .* 24 left-out validation samples", "finished"),
    "tested": ("fair", "2 faults in evaluation", "finished"),
    "trained and tested": ("fair", "2 faults in evaluation 20 steps", "finished"),
    "trunk": ("bad", "Halted at step 17", "halted .*; resumed in branch"),
    "starting": ("unknown", "No step yet", "(running|silent)"),
    "layers alone": ("unknown", "Layer values only", "last wrote"),
}


def column(tab, title):
    place = tab.locator("thead th").all_inner_texts().index(title) + 1
    return tab.locator(f"tbody tr > :nth-child({place})")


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
    levels = column(tab, "Verdict").evaluate_all("cells => cells.map((cell) => cell.className)")
    assert levels == sorted(levels, key=["bad", "fair", "good", "unknown"].index)
    expect(tab.locator("img")).to_have_count(0)

    tab.locator("#search").fill("KILL gate")  # The run that never stepped may have been killed too.
    expect(column(tab, "Cause")).to_have_text(re.compile("^log in module gate.* first trouble at step 300$"))
    rows.locator("a").press("Enter")
    shows(tab, "killed 0-308")
    tab.locator("#all").click()
    shows(tab, "overview")


@pytest.mark.parametrize(
    ("text", "title", "cell"),
    [
        ("not guarded", "Run", "^unguarded"),
        ("-inf gate optimizers", "Run", "^two optimizers"),
        ("left halted log", "Cause", "^log in module"),  # The first incident was that of `sqrt`.
        ("rate=10 rollback", "Rate now", r"^0\.1 cut to 0\.01"),
        ("sweep lr > 1 level=fair", "Steps kept", "^2 of 200"),
        ("sweep lr<1e-1", "Loss", r"^[\d.]+ → [\d.]+ best"),
        ("restored lr=1e1", "Rolled back", "^198"),
        ("validated", "Samples", "24 left out"),
    ],
)
def test_the_filter_finds_what_is_on_the_screen(url, open_tab, text, title, cell):
    shows(tab := open_tab(url), "overview")
    tab.locator("#search").fill(text)
    expect(column(tab, title)).to_have_text([re.compile(cell)])


def test_a_sweep_shows_whole_names_and_the_settings_that_differ_and_a_link_keeps_the_order(url, open_tab, page):
    shows(tab := open_tab(url, filter=LONG), "overview")
    expect(column(tab, "rate")).to_have_count(3)
    assert "width" in tab.locator("thead th").all_inner_texts()  # Other runs have none.
    assert all(column(tab, "Run").evaluate_all("cells => cells.map((cell) => cell.scrollWidth <= cell.clientWidth)"))
    for rates in (["0.01", "10", "10"], ["10", "10", "0.01"]):
        tab.locator("thead button", has_text=re.compile("^rate$")).click()
        expect(column(tab, "rate")).to_have_text(rates)
    page.reload()
    shows(tab, "overview")
    expect(column(tab, "rate")).to_have_text(["10", "10", "0.01"])


def test_a_runs_page_gives_the_way_on_and_the_cut(url, open_tab):
    expect(open_tab(url, run="left halted").locator("#resume")).to_contain_text("last-halt-step=65")
    tab = open_tab(url, run=f"{LONG} 10 rollback")
    expect(tab.locator("header")).to_contain_text("cut to 0.01")
    expect(tab.locator("#resume")).to_be_hidden()


def test_trouble_without_an_incident_has_a_first_step_too(url):
    firsts = {run["name"]: run["first_trouble"] for run in wait_for(url, "runs")}
    assert [firsts[run] for run in ("healthy", "monitored", "resumed")] == [None, 19, 3]


def test_an_unknown_run_in_the_address_is_named(url, open_tab, page):
    shows(tab := open_tab(url), "overview")
    page.goto(f"{url}#nanguard&nanguard.run=gone")
    expect(tab.locator("#notice")).to_contain_text("no run named gone")
    expect(tab.locator("#overview")).to_be_visible()


def test_a_count_filters_and_the_way_back_keeps_the_filter_and_the_order(url, open_tab):
    shows(tab := open_tab(url, order="-run"), "overview")
    tab.locator("#verdict button", has_text="without faults").click()
    expect(tab.locator("#search")).to_have_value("level=good")
    names = column(tab, "Run").all_inner_texts()
    assert set(column(tab, "Verdict").locator("strong").all_inner_texts()) == {"No faults"}
    tab.locator("tbody a", has_text="healthy").click()
    shows(tab, "healthy")
    expect(tab.locator("#filter")).to_have_value("")
    tab.locator("#all").click()
    expect(column(tab, "Run")).to_have_text(names)
    expect(column(tab, "Loss").first.locator("path")).to_have_attribute("d", re.compile("^M.*L"))


def test_the_name_and_the_verdict_stay_in_view_on_a_narrow_screen(url, open_tab):
    shows(tab := open_tab(url, size=(800, 600), filter=LONG), "overview")
    tab.locator("#overview").evaluate("table => table.scrollTo(5000, 0)")
    name, verdict = (column(tab, title).first.bounding_box() for title in ("Run", "Verdict"))
    assert 0 <= name["x"] < name["x"] + name["width"] <= verdict["x"] + 1 < verdict["x"] + verdict["width"] < 400
