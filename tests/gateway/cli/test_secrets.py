"""No secret reaches a process list or a redirected output, and no client gets an admin's key."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import chat, named_key, using
from tests.support.forked import run_kvgate
from tests.support.processes import BIN, LAUNCH, UNFORKED, wait_for

SHOW_TITLE = """
import sys
from gateway.cli.process_title import hide_secrets
hide_secrets()
print(open("/proc/self/cmdline").read().split("\\0", 3)[3].replace("\\0", " "), *sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("--api-key é1 b2 --port 1", "--api-key *** ** --port 1"),
        ("--backend_api_key=abc --hf-t abc", "--backend_api_key=*** --hf-t ***"),
        ("--redis-url redis://r?password=a", "--redis-url ********************"),
        ("--engine-arg --hf-token=a -tp 2", "--engine-arg ************ -tp 2"),
        ("--engine-env A=b --url http://a:b@c", "--engine-env *** --url ************"),
        (
            '--extra {"password":1} --extra.s3_secret a',
            "--extra ************** --extra.s3_secret *",
        ),
        ("m --max-num-batched-tokens=8 --session-key id",) * 2,
    ],
)
def test_the_command_line_shows_no_secret_and_python_keeps_it_whole(words, shown):
    output = subprocess.check_output([sys.executable, "-c", SHOW_TITLE, *words.split()], text=True)
    assert output == f"{shown}  {words}\n"


@pytest.mark.unforked_sim
def test_no_process_of_a_gateway_shows_a_secret(kvgate, redis_server):
    redis_server.client.config_set("requirepass", "hush/0123")
    secrets = ("--api-key", "hush-admin", "--hf-token", "hush-token", "--engine-env", "A_KEY=hush")
    redis_url = redis_server.url.replace("//", "//:hush/0123@")
    gateway = kvgate(
        *LAUNCH, "--workers", "1", *secrets, "--redis-url", redis_url, program=UNFORKED
    ).ready()
    gateway.key = "hush-admin"
    assert gateway.workers[0].environ()["HF_TOKEN"] == "hush-token"
    processes = [psutil.Process(gateway.process.pid), *gateway.descendants]
    assert "hush" not in str([process.cmdline() for process in processes]) + gateway.output


def test_a_redirected_banner_says_how_to_get_the_key_and_holds_none(kvgate):
    gateway = kvgate(*LAUNCH, "--workers", "1", "--connection-file", "job.json", key=None).ready()
    command = gateway.expect(r"`kvgate (key show .*) --admin`")[1].split()
    gateway.expect("curl")
    assert "kvg-" not in gateway.output
    record = json.loads(Path("job.json").read_text())
    for flags, field, status in (((), "inference_key", 403), (("--admin",), "key", 200)):
        gateway.key = gateway.command(*command, *flags).stdout.strip()
        assert gateway.key == record[field]
        assert (gateway.post(chat()).status, gateway.call("/status").status) == (200, status)


def test_a_terminal_still_shows_the_new_key():
    command = [BIN / "kvgate", "serve", *LAUNCH, "--on-demand", "--port", "0"]
    with ExitStack() as stack:
        screen, terminal = (stack.enter_context(os.fdopen(end, "rb")) for end in pty.openpty())
        process = stack.enter_context(subprocess.Popen(command, stdout=terminal))
        stack.callback(process.terminate)
        terminal.close()
        assert re.search(rb"kvg-\S+", next(line for line in screen if b"API key:" in line))


def test_without_a_state_folder_the_key_is_still_in_a_private_file(kvgate):
    Path("state").touch()
    gateway = kvgate(*LAUNCH, "--on-demand", key=None, env={"TMPDIR": str(Path.cwd())}).ready()
    file = Path(gateway.expect(r"the key are in (\S+)")[1])
    gateway.key = json.loads(file.read_text())["key"]
    assert (file.stat().st_mode & 0o777, gateway.call("/status").status) == (0o600, 200)
    gateway.process.terminate()
    wait_for(lambda: not file.exists())


def test_run_hands_its_command_no_admins_key(monkeypatch):
    Path("kvgate.yaml").write_text(json.dumps({"keys": [named_key("hush-root", role="admin")]}))
    Path(".env").write_text("KVGATE_BACKEND_API_KEY=hush-backend\n")
    monkeypatch.setenv("KVGATE_API_KEY", "hush-admin")
    monkeypatch.setenv("MY_TOKEN", "hush-root")
    script = f"""
        env | grep -c hush-
        for path in v1/models status; do
          curl -so /dev/null -w '%{{http_code}} ' -H "x-api-key: $KVGATE_API_KEY" \
            $ANTHROPIC_BASE_URL/$path
        done
        [ $OPENAI_API_KEY = $KVGATE_API_KEY ] && {BIN}/kvgate status > /dev/null
    """
    flags = [*LAUNCH, "--on-demand", "--config", "kvgate.yaml"]
    done = run_kvgate("run", *flags, "--", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (0, "0\n200 403 ")


async def test_a_metrics_key_reaches_nothing_else(cluster):
    gateway, _ = await cluster.start(1, keys=[named_key("scraper", role="metrics")])
    paths = ("/metrics", "/status", "/usage", "/v1/models")
    answers = [await gateway.call("GET", path, None, using("scraper")) for path in paths]
    answers.append(await gateway.post(chat(), headers=using("scraper")))
    assert [answer.status for answer in answers] == [200, 403, 403, 403, 403]
