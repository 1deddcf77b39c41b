"""Headless Chromium, from the path or from $CHROMIUM. Playwright only drives it."""

import contextlib
import os
import shutil

from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium():
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else NAMES
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise FileNotFoundError(
        f"the console's tests need Chromium, and there is no {' or '.join(names)}: install your "
        "system's package, as in `apt-get install chromium`, or set CHROMIUM to its path"
    )


@contextlib.contextmanager
def run_chromium():
    path = find_chromium()
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=path, args=QUIET)) as browser,
    ):
        yield browser
