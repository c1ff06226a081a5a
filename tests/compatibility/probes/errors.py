"""Probes the gateway's own errors: their statuses, codes, fields and headers."""

import hashlib
from pathlib import Path

from tests.compatibility.faulty_engine import faulty_engine
from tests.compatibility.support import ask, attach, fields, send
from tests.support.cluster import CHAT

INFERENCE_KEY = "inference-key-0123456789"
FIXED_HEADERS = ("www-authenticate", "x-should-retry", "x-kvgate-delivered")
VARYING_HEADERS = ("x-request-id", "x-kvgate-worker", "x-kvgate-hint", "retry-after")


def write_inference_key(**limits):
    digest = hashlib.sha256(INFERENCE_KEY.encode()).hexdigest()
    entry = {"name": "ann", "hash": f"sha256:{digest}", **limits}
    Path("kvgate.yaml").write_text(f"keys: [{entry}]\n")
    return "--config", "kvgate.yaml"


def describe(case, answer):
    yield f"{case}: status {answer.status}"
    error = answer.json["error"]
    yield from fields("error", error)
    for name in error.keys() - {"message"}:
        yield f"{case}: {name} {error[name]}"
    for name in FIXED_HEADERS:
        if name in answer.headers:
            yield f"{case}: header {name}: {answer.headers[name]}"
    for name in VARYING_HEADERS:
        if name in answer.headers:
            yield f"{case}: header {name}"


def refusals_and_failures(kvgate):
    flags = ("--max-body-size", "1KiB", "--request-timeout", "1", "--queue-timeout", "1")
    flags += write_inference_key(requests_per_minute=1)
    with faulty_engine("pair") as a, faulty_engine("pair") as b, faulty_engine("single") as c:
        gateway = attach(kvgate, [a.url, b.url, c.url], *flags)
        assert ask(gateway, key=INFERENCE_KEY, model="pair").status == 200
        answers = {
            "not JSON": send(gateway, "POST", CHAT, "{"),
            "no model among several": ask(gateway),
            "an unknown engine id": send(gateway, "POST", "/drain?id=none"),
            "no key": ask(gateway, key=None),
            "an inference key on /engines": send(gateway, "GET", "/engines", key=INFERENCE_KEY),
            "an unknown model": ask(gateway, model="none"),
            "an unknown response": send(gateway, "GET", "/v1/responses/resp_none"),
            "an unknown route": send(gateway, "GET", "/none"),
            "a wrong method": send(gateway, "GET", CHAT),
            "a large body": ask(gateway, "x" * 2000),
            "a key over its rate": ask(gateway, key=INFERENCE_KEY, model="pair"),
            "no tool parser": ask(gateway, "refuse", model="pair"),
            "a slow reply": ask(gateway, "hang", model="pair"),
            "two workers crash": ask(gateway, "crash", model="pair"),
            "the only worker crashes": ask(gateway, "crash", model="single"),
            "no worker is left": ask(gateway, model="single"),
        }
    for case, answer in answers.items():
        yield from describe(case, answer)
