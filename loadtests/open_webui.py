"""Holds a streamed two-turn chat in real Open WebUI, in a real browser, through a running gateway.

Install Open WebUI in an environment of its own, start `make serve`, and then:

    python -m loadtests.open_webui --program PATH/TO/open-webui
"""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from playwright.sync_api import Error, Page, expect

from gateway.http.gateway_client import GatewayClient
from gateway.tools.find_gateway import find_gateway
from loadtests.browser import chromium
from loadtests.gpu.harness import conclude, require, wait_for
from loadtests.routers import free_port

REPLY_SECONDS = 600
QUESTIONS = ("What is the capital of France? Answer in one sentence.", "And that of Italy?")
_OFFLINE = {
    "OFFLINE_MODE": "true",
    "WEBUI_AUTH": "false",
    "ENABLE_OLLAMA_API": "false",
    "ENABLE_EVALUATION_ARENA_MODELS": "false",
    "RAG_EMBEDDING_ENGINE": "openai",
    "ANONYMIZED_TELEMETRY": "false",
    "DO_NOT_TRACK": "1",
    "DEFAULT_MODEL_PARAMS": '{"max_tokens": 40, "temperature": 0}',
    # Open WebUI's own requests for chat titles, tags and follow-up questions take minutes on a CPU.
    **{f"ENABLE_{task}_GENERATION": "false" for task in ("TITLE", "TAGS", "FOLLOW_UP")},
}


@contextmanager
def open_webui(program: str, gateway: GatewayClient) -> Iterator[str]:
    port = free_port()
    connection = {"OPENAI_API_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": gateway.key or ""}
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | _OFFLINE | connection | {"DATA_DIR": folder}
        command = [program, "serve", "--host", "127.0.0.1", "--port", str(port)]
        with subprocess.Popen(command, cwd=folder, env=environment) as process:
            try:
                yield f"http://127.0.0.1:{port}"
            finally:
                process.kill()


def opens(page: Page, url: str) -> bool:
    with suppress(Error):
        return bool(page.goto(url))
    page.wait_for_timeout(1000)
    return False


def converse(page: Page, model: str) -> None:
    # Open WebUI starts with a dialog of release notes, which has to be closed first.
    page.get_by_role("button", name="Okay, Let's Go!").click()
    expect(page.get_by_text(model).first).to_be_visible()
    for turn, question in enumerate(QUESTIONS, 1):
        page.locator("#chat-input").fill(question)
        page.keyboard.press("Enter")
        finished = page.locator(".copy-response-button")
        expect(finished).to_have_count(turn, timeout=REPLY_SECONDS * 1000)
        print(question, "->", page.locator("#response-content-container").last.inner_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="open-webui")
    parser.add_argument("--url", help="the gateway, if it is not the one on this machine")
    parser.add_argument("--screenshot")
    args = parser.parse_args()
    gateway = find_gateway(args.url)
    model = gateway.call("GET", "/v1/models")["data"][0]["id"]
    with open_webui(args.program, gateway) as url, chromium() as browser:
        page = browser.new_page()
        wait_for(lambda: opens(page, url), 300, "Open WebUI answers")
        try:
            converse(page, model)
        finally:
            if args.screenshot:
                page.screenshot(path=args.screenshot)
    second, first = gateway.call("GET", "/status")["recent"][:2]
    require(all(r["streamed"] and r["status"] == 200 for r in (first, second)), "both streamed")
    require((second["worker"], second["reason"]) == (first["worker"], "prefix"), "on one worker")
    conclude()


if __name__ == "__main__":
    main()
