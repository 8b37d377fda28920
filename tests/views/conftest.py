import os
import shutil
from pathlib import Path

import pytest

from autograd_probe.render import render

SNAPSHOTS = Path(__file__).parent / "snapshots"
QUIET = ["--disable-gpu", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def matches_snapshot():
    """Compares text with a file in snapshots/. UPDATE_SNAPSHOTS=1 rewrites the file instead."""

    def matches(name, text):
        if os.environ.get("UPDATE_SNAPSHOTS"):
            (SNAPSHOTS / name).write_text(text, encoding="utf-8")
        assert text == (SNAPSHOTS / name).read_text(encoding="utf-8")

    return matches


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def browse(chromium, tmp_path):
    """Opens HTML from a file. The test fails if the page logs anything, throws, or requests anything else."""
    contexts, complaints = [], []

    def open_page(content, **options):
        path = tmp_path / f"page{len(contexts)}.html"
        path.write_bytes(content)
        contexts.append(chromium.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(10_000)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda request: request.url == path.as_uri() or complaints.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert complaints == []


@pytest.fixture
def show(browse):
    """Opens a report's page."""
    return lambda report, **options: browse(render(report, ".html"), **options)
