"""Measures a chat's time to first token while `kvgate batch --url` keeps the same gateway busy.

    kvgate run MODEL --workers 1 -- python -m loadtests.chat_beside_batch

It works with any engine, and exits 1 if a chat takes longer than three times its TTFT on the idle
engine plus one engine step. Give it one worker, because it times the steps of only one.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import openai

from loadtests.workloads import text

IDLE_CHATS = 5
CHAT_TOKENS = 50
TIMER_TOKENS = 1000


class StepTimer:
    """Times the engine's steps by a background reply, which gets one token in each."""

    def __init__(self, client: openai.OpenAI, model: str) -> None:
        self._step_ends: list[float] = []
        threading.Thread(target=self._follow, args=(client, model), daemon=True).start()

    def longest_between(self, start: float, end: float) -> float:
        steps = itertools.pairwise(self._step_ends.copy())
        return max(
            (last - first for first, last in steps if last > start and first < end), default=0
        )

    def _follow(self, client: openai.OpenAI, model: str) -> None:
        while True:
            for _ in client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": "Hello"}],
                max_tokens=TIMER_TOKENS,
                stream=True,
                extra_body={"ignore_eos": True},
                extra_headers={"x-kvgate-priority": "background"},
            ):
                self._step_ends.append(time.perf_counter())


def chat(client: openai.OpenAI, model: str, name: object) -> float:
    """Return the seconds to the first token."""
    began = time.perf_counter()
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": text(name, CHAT_TOKENS)}],
        max_tokens=8,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    times = [time.perf_counter() - began for _ in stream]
    return times[0]


def write_rows(path: Path, args: argparse.Namespace) -> None:
    with path.open("w") as file:
        for row in range(args.rows):
            body = {
                "messages": [{"role": "user", "content": text((path, row), args.tokens)}],
                "max_tokens": 16,
                "ignore_eos": True,
                "priority": args.engine_priority,
            }
            line = {"custom_id": str(row), "method": "POST", "url": "/v1/chat/completions"}
            print(json.dumps(line | {"body": body}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--tokens", type=int, default=100, help="in each row's prompt")
    parser.add_argument("--pause", type=float, default=8, help="seconds between two chats")
    parser.add_argument("--engine-priority", type=int, default=0, help="vLLM's field, for rows")
    args = parser.parse_args()
    client = openai.OpenAI()
    model = client.models.list().data[0].id
    idle_seconds = median(chat(client, model, os.urandom(8)) for _ in range(IDLE_CHATS))
    print(f"Idle: {idle_seconds:.2f} s to the first token")
    late_chats, steps = 0, StepTimer(client, model)
    with tempfile.TemporaryDirectory() as folder:
        rows, results = Path(folder, "rows.jsonl"), Path(folder, "results.jsonl")
        write_rows(rows, args)
        command = [sys.executable, "-m", "gateway", "batch", "-i", str(rows), "-o", str(results)]
        began = time.perf_counter()
        with subprocess.Popen([*command, "--url", str(client.base_url)]) as batch:
            while _is_running_after(batch, args.pause):
                sent = time.perf_counter()
                ttft_seconds = chat(client, model, os.urandom(8))
                limit_seconds = 3 * idle_seconds + steps.longest_between(sent, sent + ttft_seconds)
                late_chats += ttft_seconds > limit_seconds
                print(f"Beside the batch: {ttft_seconds:.2f} s, limit {limit_seconds:.2f} s")
        print(f"The batch took {time.perf_counter() - began:.0f} s. Late chats: {late_chats}.")
    sys.exit(batch.returncode or min(1, late_chats))


def _is_running_after(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return True
    return False


if __name__ == "__main__":
    main()
