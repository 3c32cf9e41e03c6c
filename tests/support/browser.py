"""Headless Chromium for the HTML report."""

import shutil
from contextlib import contextmanager

import pytest

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def open_browser():
    """Yield a Playwright browser, or skip the test if Chromium is not on PATH."""
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable, args=FLAGS) as browser,
    ):
        yield browser


@contextmanager
def open_page(browser, path):
    """Yield the page of the file at `path`, offline. Fail if it logs an error or requests anything else."""
    errors, requests = [], []
    with browser.new_context(offline=True, viewport={"width": 1400, "height": 1000}) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
    assert not errors
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]
