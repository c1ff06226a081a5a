"""Measures a chat's time to first token while `kvgate batch --url` keeps the same gateway busy.

    kvgate run MODEL -- python -m loadtests.chat_beside_batch

It works with any engine, and exits 1 if a chat takes longer than three times its TTFT on the idle
engine plus one engine step. The longest pause between two of the chat's tokens counts as the step.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import openai

from loadtests.workloads import text

IDLE_CHATS = 5
CHAT_TOKENS = 50


def chat(client: openai.OpenAI, model: str, name: object) -> tuple[float, float]:
    """Return the seconds to the first token, and the longest pause between two later ones."""
    began = time.perf_counter()
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": text(name, CHAT_TOKENS)}],
        max_tokens=8,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    times = [time.perf_counter() - began for _ in stream]
    return times[0], max(later - earlier for earlier, later in itertools.pairwise(times))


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
    idle_seconds = median(chat(client, model, os.urandom(8))[0] for _ in range(IDLE_CHATS))
    print(f"Idle: {idle_seconds:.2f} s to the first token")
    late_chats = 0
    with tempfile.TemporaryDirectory() as folder:
        rows, results = Path(folder, "rows.jsonl"), Path(folder, "results.jsonl")
        write_rows(rows, args)
        command = [sys.executable, "-m", "gateway", "batch", "-i", str(rows), "-o", str(results)]
        began = time.perf_counter()
        with subprocess.Popen([*command, "--url", str(client.base_url)]) as batch:
            while _is_running_after(batch, args.pause):
                ttft_seconds, step_seconds = chat(client, model, os.urandom(8))
                limit_seconds = 3 * idle_seconds + step_seconds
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
