"""Measures the memory of `kvgate batch` and its gateway on a long file, with instant engines.

The command is killed midway and run again. The exit status is 1 if a line is lost or doubled, or
if the command uses too much memory.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
import uvloop

from loadtests import routers
from loadtests.engine.instant import REPLY_BYTES, instant_engines
from loadtests.workloads import text

MAX_BYTES = 500_000_000


async def _peak_memory(command: Sequence[str], is_time_to_kill: Callable[[], bool]) -> int:
    process, peak = await asyncio.create_subprocess_exec(*command), 0
    running = routers.RunningRouter("", psutil.Process(process.pid))
    while process.returncode is None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            peak = max(peak, running.memory_bytes)
            if is_time_to_kill():
                process.kill()
        await asyncio.sleep(0.1)
    return peak


async def _run(lines: int, source: Path, output: Path) -> bool:
    with source.open("w") as file:
        for number in range(lines):
            prompt = f"{text(number % 5000, 50)} What follows from that, in case {number}?"
            print(json.dumps({"id": number, "prompt": prompt}), file=file)
    output.touch()
    async with routers.listening(instant_engines(4)) as urls:
        command = [*routers.KVGATE, "batch", "-i", str(source), "-o", str(output)]
        command += ["--data-dir", str(output.parent), "--static-backends", *urls]
        began, midway = time.monotonic(), lines * REPLY_BYTES // 2
        first = await _peak_memory(command, lambda: output.stat().st_size > midway)
        second = await _peak_memory(command, lambda: False)
        seconds = time.monotonic() - began
    with output.open() as file:
        served = Counter(r["custom_id"] for r in map(json.loads, file) if not r["error"])
    is_whole = served == Counter(map(str, range(lines)))
    print(f"{lines:,} lines, {source.stat().st_size / 1e6:.0f} MB, in {seconds:.0f} s")
    print(f"Peak memory: {first / 1e6:.0f} MB until the kill, {second / 1e6:.0f} MB after it")
    print("Each line has one result" if is_whole else "FAILED: lines are lost or doubled")
    return is_whole and max(first, second) < MAX_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=1_000_000)
    lines = parser.parse_args().lines
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not uvloop.run(_run(lines, Path(folder, "in.jsonl"), Path(folder, "out.jsonl"))))


if __name__ == "__main__":
    main()
