"""Probes a gateway with launched workers: its routes, JSON fields, metrics, log and spans."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.probes.errors import INFERENCE_KEY, write_inference_key
from tests.compatibility.support import ask, fields, read_json, send, write_model
from tests.support.cluster import CHAT, KEY, text
from tests.support.processes import SIM, wait_for

PAGES = ("/ui", "/docs", "/openapi.json")
JSON_TO_GET = ("/health", "/ready", "/version", "/v1/models", "/v1/models/sim")
RELAYED = (
    *("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"),
    *("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"),
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
)
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
FORM = '--b\r\ncontent-disposition: form-data; name="model"\r\n\r\nsim\r\n--b--\r\n'
MESSAGES = [{"role": "user", "content": "hi"}]
BODY = {"model": "sim", "messages": MESSAGES, "prompt": "hi", "input": "hi", "max_tokens": 1}
# Whether these facts hold depends on timing, and not on the release.
UNSTEADY = re.compile(r"prefill_tokens_per_second is|tokens\.(ram|disk)|history\[\]\.ttft_p\d+ is")


def launched_gateway(kvgate):
    flags = (
        *("--engine-command", SIM, "--served-model-name", "sim", "--workers", "2"),
        *("--enable-sleep-mode", "--cache-dir", "kv", "--no-cache-verify", "--log-format", "json"),
        *("--connection-file", "connection.json", *write_inference_key()),
    )
    environment = {"OTEL_TRACES_EXPORTER": "console", "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    gateway = kvgate(write_model(), *flags, env=environment).ready()
    yield from fields("the connection file", read_json("connection.json"))
    for probe in (openapi, routes, reply_headers, replies, metrics, control_routes):
        yield from (fact for fact in probe(gateway) if not UNSTEADY.search(fact))
    gateway.process.terminate()
    yield f"serve exits on SIGTERM with {gateway.process.wait(30)}"
    yield from log_lines(gateway.output)
    yield from spans(gateway.output)


def openapi(gateway):
    for path, operations in send(gateway, "GET", "/openapi.json").json["paths"].items():
        for method, operation in operations.items():
            route = f"openapi.json has {method.upper()} {path}"
            yield route
            yield from (f"{route} with {each['name']}" for each in operation.get("parameters", ()))


def routes(gateway):
    keys = {"no key": None, "an inference key": INFERENCE_KEY, "an admin's key": KEY}

    def statuses(method, path, body=None, **options):
        for holder, key in keys.items():
            status = send(gateway, method, path, body, key, **options).status
            yield f"{method} {path} with {holder}: {status}"

    for path in (*PAGES, *JSON_TO_GET, "/engines", "/status", "/metrics"):
        yield from statuses("GET", path)
    for path in ("/health", "/ready"):
        yield from statuses("HEAD", path)
    for path in (*RELAYED, "/explain"):
        yield from statuses("POST", path, BODY)
    for path in AUDIO:
        yield from statuses("POST", path, FORM, content_type="multipart/form-data; boundary=b")
    # A stored response belongs to the key that made it, so each key asks for one of its own.
    for holder, key in keys.items():
        stored = send(gateway, "POST", "/v1/responses", {"input": "hi"}, key or KEY).json["id"]
        for method, path in (("GET", "/v1/responses/ID"), ("POST", "/v1/responses/ID/cancel")):
            status = send(gateway, method, path.replace("ID", stored), key=key).status
            yield f"{method} {path} with {holder}: {status}"


def reply_headers(gateway):
    for stream in (False, True):
        headers = ask(gateway, stream=stream).headers
        for name in headers:
            if name.startswith("x-") or name == "content-type":
                yield f"a chat with stream={stream} has the header {name}"
    ask(gateway, text("repeated"))
    yield f"a repeated chat has x-kvgate-route: {ask(gateway, text('repeated')).route}"


def replies(gateway):
    # An error and a wake fill the fields, span attributes and child spans that only they have.
    assert ask(gateway, model="none").status == 404
    assert send(gateway, "POST", "/sleep?model=sim").status == 200
    assert ask(gateway).status == 200
    assert send(gateway, "POST", "/wake_up?model=sim").status == 200

    for path in JSON_TO_GET:
        yield from fields(f"GET {path}", send(gateway, "GET", path).json)
    for path in ("/health", "/ready"):
        yield f"GET {path} says {send(gateway, 'GET', path).json['status']}"
    unseen = {"messages": [{"role": "user", "content": text("unseen")}]}
    yield from fields("POST /explain", send(gateway, "POST", "/explain", unseen).json)
    verified = send(gateway, "POST", "/cache/verify?model=sim&tokens=256")
    yield from fields("POST /cache/verify", verified.json)
    yield from fields("POST /reload", send(gateway, "POST", "/reload").json)

    def status_with_history():
        """The gateway counts tokens between two of its samples, so requests must keep coming."""
        ask(gateway, text("repeated"), stream=True)
        status = send(gateway, "GET", "/status").json
        return status if {"gpu", "recomputed"} <= status["tokens"].keys() else None

    yield from fields("GET /status", wait_for(status_with_history))
    yield from fields("GET /engines", gateway.engines)


def metrics(gateway):
    page = send(gateway, "GET", "/metrics").body.decode()
    for family in text_string_to_metric_families(page):
        if family.name.startswith("kvgate_"):
            for sample in family.samples:
                yield f"metric {sample.name} is of a {family.type}"
                yield from (f"metric {sample.name} has {label}" for label in sample.labels)
                for label in sample.labels.keys() & {"state", "le"}:
                    yield f"metric {sample.name} has {label}={sample.labels[label]}"
        elif family.name == "vllm:num_requests_running":
            yield from (f"metric {family.name} has {label}" for label in family.samples[0].labels)


def control_routes(gateway):
    def call(method, path, query=""):
        answer = send(gateway, method, f"{path}?id={engine_id}{query}")
        yield f"{method} {path}: {answer.status}"
        yield from fields(f"{method} {path}", answer.json)

    engine_id = gateway.engines[0]["engine_id"]
    yield from call("GET", "/log", "&lines=5")
    for path, query in (("/sleep", "&level=1"), ("/wake_up", ""), ("/drain", ""), ("/resume", "")):
        yield from call("POST", path, query)
        yield from call("GET", "/is_sleeping")
        engine = gateway.engines[0]
        yield f"after {path}, a worker is {engine['state']}, with drained={engine['drained']}"
    yield from call("POST", "/restart")


def log_lines(output):
    for line in re.findall(r'(?m)^\{"time".*\}$', output):
        entry = json.loads(line)
        if entry.get("request", {}).get("route") == CHAT:
            yield from fields("a request's log line", entry)


def spans(output):
    for document in re.findall(r"(?ms)^\{$.*?^\}$", output):
        span = json.loads(document)
        yield f"span {span['name']} is of {span['kind']}"
        for name, value in span["attributes"].items():
            yield from fields(f"span attribute {name}", value)
