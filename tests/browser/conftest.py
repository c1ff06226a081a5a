import pytest
from playwright.sync_api import expect

from loadtests.browser import chromium
from tests.support.dashboard import dashboard_of
from tests.support.processes import LAUNCH


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=15_000)
    with chromium() as launched:
        yield launched


@pytest.fixture
def gateway(kvgate):
    return kvgate(*LAUNCH).ready()


@pytest.fixture
def page(browser, gateway):
    with dashboard_of(browser, gateway) as page:
        yield page
