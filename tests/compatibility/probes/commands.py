"""Probes the commands: their flags, their JSON output and their exit statuses."""

import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

from tests.compatibility.faulty_engine import faulty_engine
from tests.compatibility.probes.one_process import run_all
from tests.compatibility.probes.settings import every_flag
from tests.compatibility.support import fields, write_model
from tests.support.processes import BIN

SUBCOMMANDS = (
    *("serve", "run", "batch", "plan", "doctor", "status", "explain", "reload", "sleep", "wake"),
    *("bench", "cache verify", "config import", "key new", "kv capture", "kv show"),
)
LOAD_TESTS = (
    *("batch", "batch_memory", "open_webui", "overhead", "peers", "soak"),
    *("gpu.batch", "gpu.cache", "gpu.kv", "gpu.kvcached", "gpu.plan", "gpu.routing", "gpu.sleep"),
)
COMMANDS = (
    "kvgate",
    "kvgate-sim",
    *(f"kvgate {name}" for name in SUBCOMMANDS),
    *(f"python -m loadtests.{name}" for name in LOAD_TESTS),
)
# An option's line starts with its spellings, such as "--output  -o" or "-h, --help".
SPELLINGS = re.compile(r"[│|* ]*((?:--?[a-z][\w.-]*[, ]*)+)")


def flags(_kvgate):
    # On a wide terminal no description wraps, so only an option's own line starts with a flag.
    environment = os.environ | {"COLUMNS": "500", "TERMINAL_WIDTH": "500", "TERM": "dumb"}
    pages = run_all([f"{command} --help" for command in COMMANDS], environment)
    for command, (_, page) in zip(COMMANDS, pages, strict=True):
        for line in page.splitlines():
            if not (spellings := SPELLINGS.match(line)):
                continue
            names = spellings[1].replace(",", " ").split()
            yield from (f"{command} {name}" for name in names)
            if default := re.search(r"\[default: (.*?)\]", line):
                yield f"{command} {names[0]} defaults to {default[1]}"


def exit_statuses(_kvgate):
    model = write_model()
    for prompt in ("refuse", "hang"):
        Path(f"{prompt}.txt").write_text(prompt)
    with faulty_engine("sim") as engine:
        batch = f"batch --url {engine.url}"
        # A gateway that launches no engine refuses any flag that is not its own.
        attached = f"--static-backends {engine.url} {shlex.join(every_flag())}"
        cases = {
            "plan": f"plan {model} --gpus l40s:2 --json",
            "an unknown flag": "status --no-such-flag",
            "status, with no gateway": "status",
            "serve, with a wrong setting": f"serve {model} --port x",
            "doctor, with a failure": f"doctor {model} --engine-command ./missing",
            "batch, with a failed request": f"{batch} -i refuse.txt -o failed.jsonl",
            "batch, with another job's output": f"{batch} -i hang.txt -o failed.jsonl",
            "run, with every flag and a command that exits 7": f"run {attached} -- sh -c 'exit 7'",
        }
        results = dict(
            zip(cases, run_all(f"kvgate {line}" for line in cases.values()), strict=True)
        )
        yield from (f"{case}: {status}" for case, (status, _) in results.items())
        yield from fields("plan --json", json.loads(results["plan"][1]))

        hanging = [BIN / "kvgate", *batch.split(), "-i", "hang.txt", "-o", "interrupted.jsonl"]
        with subprocess.Popen(hanging) as interrupted:
            engine.is_hanging.wait(30)
            interrupted.send_signal(signal.SIGINT)
        yield f"batch, interrupted: {interrupted.returncode}"
