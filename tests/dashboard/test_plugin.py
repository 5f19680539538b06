"""How records get from a run to the page."""

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lightning_nanguard import NanGuardCallback
from lightning_nanguard.reporting import timeline
from tests.dashboard.runs import board
from tests.dashboard.server import expect, shows, tensorboard, wait_for
from tests.helpers import Model, fit, make_batches

pytestmark = pytest.mark.xdist_group("dashboard")


def test_a_resumed_run_continues_the_one_that_it_came_from(url, open_tab):
    tab = open_tab(url, run="resumed")
    shows(tab, "resumed 0-90 grad_norm")
    expect(tab.locator(".incident").last).to_contain_text("Step 64 · halted")
    view = wait_for(url, "view?run=resumed")
    assert [step for step, bounds in enumerate(view["loss"]) if bounds is None] == [63, 64]
    assert view["marks"]["halt"][64] == 1


def test_a_killed_run_has_written_every_fault(url):
    view = wait_for(url, "view?run=killed")
    assert np.flatnonzero(view["marks"]["fault"]).tolist() == list(range(300, 308))
    assert [card["count"] for card in view["incidents"]] == [8]


def test_damaged_records_are_left_out_and_counted(url, open_tab):
    tab = open_tab(url, run="damaged")
    expect(tab.locator("#notice")).to_have_text("Left out 5 damaged records.")
    expect(tab.locator("#verdict")).to_contain_text("5 steps")


@pytest.mark.parametrize("fast", ["true", "false"])
def test_no_fault_is_lost_to_sampling(logdir, fast):
    with tensorboard(logdir / "many records", "--load_fast", fast) as address:
        view = wait_for(address, "view?run=.&width=7", lambda view: view["status"] == "finished")
        assert view["verdict"]["totals"].startswith("600 steps")
        assert sum(view["marks"]["fault"]) == 60
        view = wait_for(address, "view?run=.")
        assert np.flatnonzero(view["marks"]["fault"]).tolist() == list(range(5, 600, 10))


def test_it_says_what_to_do_without_data_and_then_follows_a_live_run(tmp_path, open_tab, monkeypatch):
    def look(trainer, *args):
        if trainer.global_step == 10:
            expect(tab.locator("#verdict")).to_contain_text("10 steps")
            expect(tab.locator("#status")).to_contain_text("running")
        elif trainer.global_step == 13:
            tab.locator(".incident").click()
            tab.locator("#report pre").select_text()
            selected.append(selection())
        elif trainer.global_step == 16:  # The repeat changes the report, which has to wait.
            expect(tab.locator(".incident")).to_contain_text("2 times")
            selected.append(selection())
            expect(tab.locator("#report")).to_be_focused()

    def selection():
        return tab.locator("body").evaluate("() => String(getSelection())")

    monkeypatch.setattr(timeline, "_FLUSH_STEPS", 1)
    selected, made = [], make_batches(17, {12: "forward", 15: "forward"})
    with tensorboard(tmp_path) as address:
        tab = open_tab(address)
        expect(tab.locator("#empty")).to_contain_text("callbacks=[NanGuardCallback()]")
        expect(tab.locator("#empty")).to_be_visible()
        fit(Model(), made, NanGuardCallback(), LambdaCallback(on_train_batch_start=look), **board(tmp_path, "live"))
        expect(tab.locator("#empty")).to_be_hidden()
    assert selected[0].startswith("NanGuard: `log`")
    assert selected[0] == selected[1]
