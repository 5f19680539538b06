"""Cards, marks and reports, and the address that leads back to them."""

import re

import pytest

from tests.dashboard.runs import LONG, MARKUP
from tests.dashboard.server import expect, shows, wait_for, x_of

pytestmark = pytest.mark.xdist_group("dashboard")
FAULT_LANE, EVALUATION_LANE, ROLLBACK_LANE = 21, 35, 49


def test_a_card_moves_to_its_step_and_opens_the_report_as_text(url, open_tab):
    tab = open_tab(url, run="troubled")
    tab.locator(".incident").first.click()
    shows(tab, "troubled 10-90 grad_norm")
    expect(tab.locator("#report pre")).to_contain_text(f"`log` in module `{MARKUP}`")
    expect(tab.locator("#report pre")).to_contain_text("shift = gate[:, :1].log()")
    expect(tab.locator("img")).to_have_count(0)


@pytest.mark.parametrize(
    ("run", "step", "lane", "heading"),
    [
        ("troubled", 50, FAULT_LANE, "Step 50 · skipped"),
        ("troubled", 130, FAULT_LANE, "Step 50 · skipped"),
        ("troubled", 221, ROLLBACK_LANE, "Step 221 · rolled back"),
        ("validated", 39, EVALUATION_LANE, "Validation at step 19 · skipped"),
        ("version 1", 9, ROLLBACK_LANE, "First at step 6 · rolled back"),
    ],
)
def test_a_mark_opens_its_incident(url, open_tab, run, step, lane, heading):
    tab = open_tab(url, run=run)
    expect(tab.locator("#report")).to_be_hidden()
    tab.locator("#marks").click(position={"x": x_of(tab, step), "y": lane})
    expect(tab.locator("#report")).to_be_visible()
    expect(tab.locator("#report h2")).to_have_text(heading)


def test_a_mark_zooms_to_its_step_and_tells_of_that_occurrence(url, open_tab):
    tab = open_tab(url, run="troubled")
    tab.locator("#marks").click(position={"x": x_of(tab, 130), "y": FAULT_LANE})
    shows(tab, "troubled 90-170")
    expect(tab.locator("#report h3")).to_contain_text("At step 130: batch 130 of epoch 0")


def test_a_test_on_its_own_shows_its_incidents_and_takes_no_steps_from_a_fit(url, open_tab):
    tab = open_tab(url, run="tested")
    expect(tab.locator("#charts")).to_be_hidden()
    tab.locator(".incident").click()
    expect(tab.locator("#report h2")).to_have_text("Test · warned")
    shows(open_tab(url, run="trained and tested"), "trained and tested 0-20")
    expect(tab.locator(".incident")).to_have_count(1)


def test_a_global_step_that_differs_is_explained(url, open_tab):
    tab = open_tab(url, run="two optimizers")
    tab.locator(".incident").click()
    expect(tab.locator(".incident")).to_have_text(re.compile("^Step 30 .*Global step 60"))
    expect(tab.locator("#report pre")).to_contain_text("global step 60")
    expect(tab.locator("#report p")).to_contain_text("counts the steps of every optimizer")


@pytest.mark.parametrize("size", [(1400, 900), (1280, 600)])
def test_keys_open_and_close_a_report_and_the_charts_keep_their_zoom_and_size(url, open_tab, page, size):
    tab = open_tab(url, size, run="troubled")
    tab.locator(".incident").first.press("Enter")
    shows(tab, "troubled 10-90")
    expect(tab.locator("#report")).to_be_focused()
    boxes = {name: tab.locator(f"#{name}").bounding_box() for name in ("loss", "scale", "heat", "axis")}
    assert all(boxes[name]["height"] >= least for name, least in {"loss": 80, "scale": 60, "heat": 140}.items())
    assert boxes["axis"]["y"] + boxes["axis"]["height"] <= size[1]
    page.keyboard.press("Escape")
    expect(tab.locator("#report")).to_be_hidden()
    expect(tab.locator(".incident").first).to_be_focused()
    assert "steps=10-90" in page.url


def test_the_address_holds_the_run_the_incident_the_zoom_and_the_filter(url, open_tab, page):
    shows(tab := open_tab(url), "overview")
    tab.locator("#run").select_option("troubled")
    tab.locator(".incident").last.click()
    tab.locator("#channel").select_option("weight_norm")
    tab.locator("#filter").fill("a&b=c #%+")
    shows(tab, "troubled 181-261 weight_norm")
    page.reload()
    shows(tab, "troubled 181-261 weight_norm")
    expect(tab.locator("#filter")).to_have_value("a&b=c #%+")
    expect(tab.locator("#report h2")).to_have_text("Step 221 · rolled back")
    page.go_back()
    shows(tab, "overview")


def test_each_rollback_has_its_own_card_and_the_heading_lists_them(url, open_tab):
    tab = open_tab(url, run=f"{LONG} 10 rollback")
    expect(tab.locator(".incident.rollback b")).to_have_text(["Step 98 · rolled back", "Step 197 · rolled back"])
    expect(tab.locator("#verdict")).to_contain_text("rolled back at steps 98, 197")


@pytest.mark.parametrize(("run", "kind", "step"), [("halted", "halt", 64), ("version 2", "rollback", 9)])
def test_a_click_on_a_card_goes_to_its_halt_or_rollback(url, open_tab, page, run, kind, step):
    open_tab(url, run=run).locator(f".incident.{kind}").click()
    page.wait_for_url(re.compile(f"nanguard.at={step}(&|$)"))


def test_an_open_report_keeps_its_step_when_the_chart_is_panned(url, open_tab):
    (incident,) = wait_for(url, "view?run=many records")["incidents"]
    tab = open_tab(url, run="many records", incident=incident["id"], at="105", steps="500-540")
    expect(tab.locator("#report h3")).to_contain_text("At step 105")


def test_the_counts_of_a_branch_leave_out_what_came_after_its_checkpoint(url):
    counts = {
        run: [each["count"] for each in wait_for(url, f"view?run={run}")["incidents"]] for run in ("trunk", "branch")
    }
    assert counts == {"trunk": [4, 5], "branch": [1]}
