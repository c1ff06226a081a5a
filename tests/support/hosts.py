"""A front and its joined hosts, each a process of its own."""

import json
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.support.cluster import CHAT, KEY, chat, text
from tests.support.processes import SIM, wait_for

JOIN_KEY = "join-key-0123456789"
# A busy machine can stall a host for seconds, which only a test of silence may count as a loss.
PATIENT = {
    "gateway.hosts.link.LOST_AFTER_BEATS": 60,
    "gateway.hosts.link.LATE_AFTER_BEATS": 60,
    "gateway.hosts.hosted.REJOIN_SECONDS": 60,
}
EAGER = {"gateway.join.membership.RENEW_SECONDS": 0.2, "gateway.join.membership.RETRY_SECONDS": 0.1}


def configure(*models, **settings):
    defaults = {"engine_command": SIM, "workers": 1, "no_local_workers": True}
    config = defaults | {"models": list(models or [{"model": "sim"}])} | settings
    Path("front.yaml").write_text(json.dumps(config))
    return "--config", "front.yaml"


def start_front(kvgate, *arguments, constants=PATIENT, **options):
    env = {"KVGATE_JOIN_KEY": JOIN_KEY}
    return kvgate(*arguments or configure(), env=env, constants=constants, **options).ready()


def start_host(kvgate, front, name, *arguments, key=JOIN_KEY, constants=EAGER, **variables):
    env = {"KVGATE_JOIN_KEY": key, "SLURMD_NODENAME": name} | variables
    options = {"program": ("kvgate", "join"), "env": env, "key": None, "constants": constants}
    return kvgate(front.url, *arguments, **options)


def states(front):
    return {engine["engine_id"]: engine["state"] for engine in front.engines}


def until_states(front, expected):
    wait_for(lambda: states(front) == expected, 30, lambda: f"{states(front)}\n{front.output}")


def ask_until_answered_by(front, workers, **fields):
    """Begin chats until each of these workers has had one. A stalled worker misses some turns."""
    answers = []
    while {answer.worker for answer in answers} != set(workers):
        assert len(answers) < 200, [answer.worker for answer in answers]
        answers.append(front.post(chat(text(len(answers)), **fields)))
        assert answers[-1].status == 200
    return answers


def problems(front):
    return front.call("/status").json["problems"]


@contextmanager
def streaming(front, tokens):
    """Begin a stream. Yield its worker, and a function that returns its whole text."""
    connection = HTTPConnection("127.0.0.1", front.port, timeout=90)
    body = json.dumps(chat(stream=True, max_tokens=tokens))
    connection.request(
        "POST", CHAT, body, {"authorization": f"Bearer {KEY}", "content-type": "application/json"}
    )
    reply = connection.getresponse()
    assert reply.status == 200

    def read():
        *events, done = (line[6:] for line in reply.read().split(b"\n") if line[:5] == b"data:")
        assert done == b"[DONE]"
        deltas = (json.loads(event)["choices"][0]["delta"] for event in events)
        return "".join(delta.get("content") or "" for delta in deltas)

    try:
        yield reply.headers["x-kvgate-worker"], read
    finally:
        connection.close()
