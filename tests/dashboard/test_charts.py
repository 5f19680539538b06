"""What the canvases show, down to their pixels."""

import re

import pytest

from tests.dashboard.runs import CULPRITS
from tests.dashboard.server import expect, painted, shows, wait_for, x_of

pytestmark = pytest.mark.xdist_group("dashboard")


def tooltip_at(tab, step, y):
    tab.locator("#heat").hover(position={"x": x_of(tab, step), "y": y})
    return tab.locator("#tooltip").inner_text()


@pytest.mark.parametrize(("channel", "value"), [("grad_norm", "not finite"), ("nonfinite", "100%")])
def test_each_nonfinite_gradient_is_red_at_its_own_step(url, open_tab, channel, value):
    tab = open_tab(url, run="wide", channel=channel)
    assert painted(tab, "#heat", "fault", 1102)
    assert not painted(tab, "#heat", "fault", 1080)

    tab = open_tab(url, run="wide", channel=channel, steps="1090-1110")
    red = {step: heights for step in range(1090, 1110) if (heights := painted(tab, "#heat", "fault", step))}
    assert list(red) == list(CULPRITS)
    for step, name in CULPRITS.items():
        assert len(red[step]) == 3
        assert any(tooltip_at(tab, step, y).startswith(f"{name}: {value}\nstep {step:,}") for y in red[step])
    assert ("largest norm in steps 1,088 to 1,095" in tooltip_at(tab, 1092, 10)) == (channel == "grad_norm")


def test_hovering_over_a_red_dot_names_its_parameter_and_no_neighbour(url, open_tab):
    tab = open_tab(url, run="wide")
    for y in painted(tab, "#heat", "fault", 1102):
        assert tooltip_at(tab, 1102, y).split(":")[0] in CULPRITS.values()


@pytest.mark.parametrize(
    ("run", "channel", "step", "name"),
    [
        ("warned", "weight_norm", 19, "net.4.weight"),
        ("monitored", "weight_norm", 19, "net.4.weight"),
        ("troubled", "weight_norm", 221, "net.4.weight"),
        ("nan layers", "weight_norm", 21, "net.0.weight"),
        ("nan layers", "output_peak", 20, "net"),
        ("nan layers", "output_headroom", 20, "net"),
        ("nan layers", "gradient_peak", 20, "net"),
    ],
)
def test_nonfinite_weights_and_layer_values_are_red(url, open_tab, run, channel, step, name):
    tab = open_tab(url, run=run, channel=channel)
    assert not painted(tab, "#heat", "fault", step - 2)
    assert tooltip_at(tab, step, painted(tab, "#heat", "fault", step)[2]).startswith(f"{name}: not finite")


def test_the_norms_can_be_seen_without_the_red(url, open_tab):
    assert painted(open_tab(url, run="many records"), "#heat", "fault", 595)
    assert not painted(open_tab(url, run="many records", channel="finite_grad_norm"), "#heat", "fault", 595)


def test_weights_are_no_longer_red_after_a_rollback(url, open_tab):
    assert not painted(open_tab(url, run="troubled", channel="weight_norm"), "#heat", "fault", 223)


def test_a_routine_overflow_is_not_as_red_as_a_fault(url, open_tab):
    tab = open_tab(url, run="skips")
    assert not painted(tab, "#heat", "fault", 25)
    assert "in an overflow" in tooltip_at(tab, 25, painted(tab, "#heat", "faint-fault", 25)[2])


def test_the_scale_chart_draws_no_dip_where_the_scale_grows(url, open_tab):
    scales = [low for low, *_ in wait_for(url, "view?run=troubled")["scale"]]
    growth = next(step for step in range(1, 300) if scales[step] > scales[step - 1])
    for size in (640, 660, 680, 700):  # Several steps share a bucket, in different ways.
        tab = open_tab(url, (size, 900), run="troubled", steps=f"{size % 7}-300")
        heights = [max(painted(tab, "#scale", "line", growth + part / 2), default=0) for part in range(-8, 9)]
        drawn = [height for height in heights if height]
        assert drawn[0] > drawn[-1]
        assert drawn == sorted(drawn, reverse=True)


def test_the_heat_map_switches_filters_and_zooms(url, open_tab):
    tab = open_tab(url, run="troubled")
    tab.locator("#filter").fill("NET.4")
    for channel, text in {"weight_norm": r"net\.4\.weight: [\d.]+\n", "output_headroom": r"net\.4: [\d,]+.\n"}.items():
        tab.locator("#channel").select_option(channel)
        shows(tab, f"troubled 0-300 {channel}")
        assert re.match(f"{text}step 105\n.*measured at step 10[01]$", tooltip_at(tab, 105, 10), re.S)

    heat, (start, stop) = tab.locator("#heat"), ({"x": x_of(tab, step), "y": 10} for step in (200, 239))
    heat.drag_to(heat, source_position=start, target_position=stop)
    shows(tab, "troubled 200-240")
    for key, steps in {"ArrowLeft": "190-230", "+": "200-220", "-": "190-230", "0": "0-300"}.items():
        tab.locator("#charts").press(key)
        shows(tab, f"troubled {steps}")


@pytest.mark.parametrize(("scheme", "background"), [("dark", "rgb(48, 48, 48)"), ("light", "rgb(255, 255, 255)")])
def test_it_follows_tensorboards_theme(url, open_tab, page, scheme, background):
    page.emulate_media(color_scheme=scheme)
    page.goto("about:blank")  # TensorBoard asks for the scheme only as it loads.
    expect(open_tab(url, run="healthy").locator("body")).to_have_css("background-color", background)
