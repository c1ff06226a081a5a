import pytest
from playwright.sync_api import expect

from loadtests.browser import chromium
from tests.support.cluster import KEY, chat, text
from tests.support.processes import LAUNCH

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=15_000)
    with chromium() as launched:
        yield launched


@pytest.fixture
def gateway(kvgate):
    return kvgate(MARKUP, *LAUNCH[1:], "--served-model-name", "sim", MARKUP).ready()


@pytest.fixture
def page(browser, gateway):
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


def test_an_operator_needs_only_the_key_and_a_keyboard(page, gateway):
    sign_in(page, "wrong")
    expect(page.get_by_role("alert")).to_contain_text("not this gateway's")
    sign_in(page)
    worker = page.locator("#workers tr").first
    for button, state in (
        ("Sleep", "asleep"),
        ("Wake", "ready"),
        ("Drain", "draining"),
        ("Resume", "ready"),
    ):
        press(page, f"{button} sim-0")
        expect(worker).to_contain_text(state)
    expect(page.get_by_role("button", name="Drain sim-0")).to_be_focused()
    press(page, "Restart sim-0")
    expect(worker).to_contain_text("starting")
    gateway.kill()
    expect(page.get_by_role("alert")).to_contain_text("stale")


def test_it_shows_the_caches_effect_and_text_stays_text(page, gateway):
    sign_in(page)
    expect(page.locator("#cached")).to_have_text("No prompts yet")
    page.wait_for_timeout(2500)
    for _ in range(4):
        gateway.post(chat(text(1, 8000), model=MARKUP, stream=True))
    expect(page.locator("#cached")).to_have_text("75% from cache")
    expect(page.locator("#recent tr").first).to_contain_text(f"{MARKUP}200 sim-0prefix")
    expect(page.locator("#ttft")).to_contain_text("ms")
    press(page, "Log sim-0")
    expect(page.get_by_role("dialog")).to_contain_text(f"Starting to load model {MARKUP}")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert page.locator("img").count() == 0

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


def test_the_tiers_are_listed_only_for_a_model_that_has_them(page, kvgate):
    sign_in(page)
    expect(page.locator("#workers tr").first).to_be_visible()
    expect(page.get_by_role("heading", name="KV tiers")).to_be_hidden()

    with_tiers = kvgate(*LAUNCH, "--cache-ram", "2", "--cache-dir", "kv").ready()
    other_page = page.context.browser.new_page()
    other_page.goto(f"{with_tiers.url}/ui/")
    expect(other_page.get_by_label("API key")).to_be_focused()
    sign_in(other_page)
    expect(other_page.locator("#tiers tr")).to_contain_text(["of 2.0 GiB", "Disk"])
    other_page.close()
