"""Chromium, the steps of using the web UI, and a proxy that puts a server behind a path prefix."""

import shutil
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect, sync_playwright

PREFIX = "/tools/barca/"
PATIENCE_MS = 40_000
_QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
).split()


@contextmanager
def chromium():
    """It keeps an event loop running in this thread, so it must not outlast its module."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        # With none on PATH, Playwright takes its own download.
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


def card(page, name):
    return page.locator(f"[data-id='pipeline.py:{name}']")


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def visit(page, label):
    page.get_by_role("link", name=label, exact=True).click()


def choose(page, name):
    page.get_by_label("Search nodes").fill(name)
    page.keyboard.press("Enter")
    return page.locator(".panel")


class Proxy(ThreadingHTTPServer):
    """While `upstream` is None it answers 502. `strays` are the paths asked for outside the prefix."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.upstream, self.strays = None, []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(BaseHTTPRequestHandler):
    def forward(self):
        if not self.path.startswith(PREFIX):
            self.server.strays.append(self.path)
            return self.send_error(404)
        if not (port := self.server.upstream):
            return self.send_error(502)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        with suppress(OSError):
            connection.request(self.command, self.path[len(PREFIX) - 1 :], body, dict(self.headers))
            response = connection.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.read())
        return connection.close()

    do_GET = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass
