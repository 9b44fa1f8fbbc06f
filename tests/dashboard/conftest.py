import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

pytest.register_assert_rewrite("dashboard.pages")

# Chromium would otherwise look for its maker's servers when it starts.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="package")
def browser():
    names = [os.environ.get("CHROMIUM") or "chromium", "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "needs Chromium on the PATH, or in CHROMIUM; scripts/test.sh installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--disable-gpu"])


@pytest.fixture
def visit(browser):
    """Open a file, offline. The test fails if the page logs or throws anything, or asks for any other address."""
    contexts, troubles = [], []

    def visit(path, fragment="", width=1280, **options):
        contexts.append(browser.new_context(viewport={"width": width, "height": 900}, offline=True, **options))
        page, address = contexts[-1].new_page(), path.as_uri()
        page.on("console", lambda message: troubles.append(f"console: {message.text}"))
        page.on("pageerror", lambda error: troubles.append(f"thrown: {error.stack}"))
        page.on("dialog", lambda dialog: (troubles.append(f"dialog: {dialog.message}"), dialog.dismiss()))
        page.on("request", lambda it: it.url.partition("#")[0] == address or troubles.append(f"request: {it.url}"))
        page.goto(address + fragment)
        page.wait_for_selector("main[aria-busy=false]")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert troubles == []
