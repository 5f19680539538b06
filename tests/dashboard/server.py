"""Starting TensorBoard, asking it, and reading the tab's page."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.request
from urllib.parse import quote

import pytest

LEFT, RIGHT = 230, 16


@contextlib.contextmanager
def tensorboard(logdir, *flags):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logdir, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen([*command, "--reload_interval", "1", *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(match[0] for line in server.stderr if (match := re.search(r"http://127.0.0.1:\d+/", line)))
        finally:
            server.terminate()


def wait_for(url, route, is_ready=bool):
    for _ in range(300):
        with (
            contextlib.suppress(urllib.error.HTTPError),
            urllib.request.urlopen(f"{url}data/plugin/nanguard/{quote(route, '?&=')}") as reply,
        ):
            if is_ready(body := json.load(reply)):
                return body
        time.sleep(0.1)
    raise TimeoutError(route)


def expect(locator):
    api = pytest.importorskip("playwright.sync_api")
    api.expect.set_options(timeout=30_000)
    return api.expect(locator)


def shows(tab, pattern):
    """Wait until the tab shows `run start-stop channel`, or `overview`."""
    expect(tab.locator("body")).to_have_attribute("data-shown", re.compile(f"^{pattern}"))


def x_of(tab, step):
    start, stop = map(int, re.search(r"(\d+)-(\d+) \w+$", tab.locator("body").get_attribute("data-shown")).groups())
    return LEFT + (tab.locator("#axis").bounding_box()["width"] - LEFT - RIGHT) * (step + 0.5 - start) / (stop - start)


_PAINTED = """(canvas, [tone, x]) => {
  const wanted = getComputedStyle(canvas).getPropertyValue(`--${tone}`).trim().slice(1);
  const colour = [0, 2, 4].map((at) => parseInt(wanted.slice(at, at + 2), 16));
  const { data } = canvas.getContext("2d").getImageData(Math.floor(x), 0, 1, canvas.height);
  const isWanted = (y) => data[4 * y + 3] > 0 && colour.every((part, at) => Math.abs(data[4 * y + at] - part) < 12);
  return [...Array(canvas.height).keys()].filter(isWanted);
}"""


def painted(tab, canvas, tone, step):
    """The heights at which a canvas has one of the style sheet's colours, above a step."""
    return tab.locator(canvas).evaluate(_PAINTED, [tone, x_of(tab, step)])
