"""The Chromium on PATH, driven by Playwright, and a client of the operator page's API."""

import json
import os
import shutil
from base64 import b64encode
from contextlib import contextmanager
from urllib.parse import quote, urlencode

import pytest
import urllib3
lazy from playwright.sync_api import expect, sync_playwright

# The first three disable Chromium's own network requests.
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
CHROMIUM_FLAGS += ["--disable-gpu", "--disable-quic", "--no-first-run"]


@contextmanager
def launch_chromium():
    """Yield a headless browser. Without Chromium, the test is skipped, or fails in CI."""
    if not (executable := shutil.which("chromium")):
        skip_or_fail = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        skip_or_fail("chromium is not installed; .ci/install installs it on Debian")
    expect.set_options(timeout=30_000)
    with (
        sync_playwright() as driver,
        driver.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS) as browser,
    ):
        yield browser


class ApiClient:
    """Paths are relative to `monitor` unless they start with /. `user` is "name:password"."""

    def __init__(self, url, monitor="column", user=None, **headers):
        self.url, self.monitor, self.headers = url, quote(monitor), headers
        if user:
            self.headers["Authorization"] = f"Basic {b64encode(user.encode()).decode()}"

    def send_request(self, path, body=None):
        """POST `body`, or GET without one. Return the status, and the decoded JSON or else the response."""
        path = path if path.startswith("/") else f"/api/monitors/{self.monitor}/{path}".rstrip("/")
        body = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        response = urllib3.request(
            method, self.url + path, body=body, headers=self.headers, retries=False, timeout=60
        )
        return response.status, response.json() if "json" in response.headers["Content-Type"] else response

    def get(self, path="", **query):
        status, response = self.send_request(f"{path}?{urlencode(query)}" if query else path)
        assert status == 200, response
        return response

    def post(self, path, **body):
        status, response = self.send_request(path, body)
        assert status in (200, 202), response
        return response
