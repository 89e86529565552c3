import re

import pytest
from support.browser import PATIENCE_MS, Proxy, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def proxy():
    """Set its `upstream` to a server's port. A request outside its path prefix fails the test."""
    with Proxy() as started:
        yield started
    assert started.strays == []


@pytest.fixture
def blank(browser, proxy):
    """A page on which any script error, alert or breach of the security policy fails the test."""
    context, faults = browser.new_context(viewport={"width": 1300, "height": 800}), []
    page = context.new_page()
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda said: re.search("Security|Trusted", said.text) and faults.append(said.text))
    yield page
    context.close()
    assert faults == []
