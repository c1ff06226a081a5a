"""Starts headless Chromium with its background network traffic switched off."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

from engines.errors import SetupError

_OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def chromium() -> Iterator[Browser]:
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    programs = [path for path in map(shutil.which, names) if path]
    if not programs:
        raise SetupError("There is no Chromium on PATH.", "Install it, or name it in CHROMIUM.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=programs[0], args=_OFFLINE)
