"""A real TensorBoard over the logs of real runs, and headless Chromium."""

import shutil
from urllib.parse import quote, urlencode

import pytest

from tests.dashboard import runs
from tests.dashboard.server import shows, tensorboard, wait_for


@pytest.fixture(scope="package")
def logdir(tmp_path_factory):
    runs.write(folder := tmp_path_factory.mktemp("logs"))
    return folder


@pytest.fixture(scope="package")
def url(logdir):
    def is_complete(found):
        stamps.append([run["stamp"] for run in found])
        return len(found) == len(list(logdir.iterdir())) and stamps[-5:] == [stamps[-1]] * 5

    stamps = []
    with tensorboard(logdir) as address:
        wait_for(address, "runs", is_complete)
        yield address


@pytest.fixture(scope="package")
def browser(logdir):
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("the tab's tests need Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="package")
def page(browser):
    """One for all tests, since TensorBoard's own script takes seconds to load."""
    return browser.new_page()


@pytest.fixture
def open_tab(page):
    """Opens the tab, and afterwards checks that it raised no error and fetched nothing from elsewhere."""
    problems, urls = [], []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "dialog": lambda dialog: problems.append(dialog.message),
        "request": lambda request: request.url.startswith((*urls, "blob:", "data:")) or problems.append(request.url),
    }

    def open_tab(url, size=(1400, 900), **place):
        if not page.url.startswith(url):
            page.goto("about:blank")
            problems.clear()
        urls.append(url)
        tab = page.frame_locator("iframe")
        if "nanguard.run=" in page.url and "run" in place:  # Or the last test's view of the run would pass for this.
            page.goto(f"{url}#nanguard")
            shows(tab, "overview")
        page.set_viewport_size({"width": size[0], "height": size[1]})
        pairs = urlencode({f"nanguard.{key}": value for key, value in place.items()}, quote_via=quote)
        page.goto(f"{url}#nanguard&{pairs}".rstrip("&"))
        if "run" in place:
            shows(tab, f"{place['run']} {place.get('steps', '[0-9-]+')} {place.get('channel', '')}")
        return tab

    for event, listener in listeners.items():
        page.on(event, listener)
    yield open_tab
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not problems
