from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support.cluster import KEY


@contextmanager
def dashboard_of(browser, gateway):
    """The sign-in page. The page must raise no error, and ask no other server for anything."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda r: r.url.startswith(gateway.url) or faults.append(r.url))
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(f"{gateway.url}/ui/")
    expect(page.get_by_label("API key")).to_be_focused()
    yield page
    page.close()
    assert faults == []


def sign_in(page, key=KEY):
    page.keyboard.type(key)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name).focus()
    page.keyboard.press("Enter")


def first_worker(page):
    return page.locator("#workers tr").first
