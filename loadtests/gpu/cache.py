"""Checks the KV tiers on real engines. Arguments that it does not know go to `kvgate serve`.

s3:    verify at several lengths; with --s3-command, also an outage and the recovery from it.
disk:  verify passes on a folder, and fails once its chunks are corrupted.
faults: S3 hangs, stops and loses its chunks between requests that would load from it. The server
       of --s3-command must keep its objects in memory, and the caches must hold under 8 prompts.
"""

import argparse
import itertools
import math
import os
import shlex
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from engines.vllm.logprobs import FIRST_TOKEN, TOLERANCE, Logprobs, deviation, of_first_token
from loadtests.gpu.harness import Gateway, require, serving, token_ids, wait_for

SCORING = {"echo": True, "logprobs": 1, "max_tokens": 1}


@contextmanager
def s3_server(command: str | None) -> Iterator["subprocess.Popen[bytes] | None"]:
    if not command:
        yield None
        return
    with subprocess.Popen(shlex.split(command), stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(2)
            yield server
        finally:
            server.kill()


@contextmanager
def corrupting(folder: Path) -> Iterator[None]:
    """Rotate the bytes of each new chunk. Its size stays the same, so it still loads."""
    stop, seen = threading.Event(), set(folder.rglob("*.data"))

    def watch() -> None:
        while not stop.wait(0.05):
            for chunk in set(folder.rglob("*.data")) - seen:
                seen.add(chunk)
                with suppress(FileNotFoundError), chunk.open("r+b") as file:
                    content = file.read()
                    cut = len(content) // 3 // 4 * 4 + 4
                    os.pwrite(file.fileno(), content[cut:] + content[:cut], 0)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def tier_is(gateway: Gateway, state: str) -> bool:
    return all(engine["cache"]["state"] == state for engine in gateway.engines)


def check_s3(serve: list[str], lengths: list[int], command: str | None) -> None:
    with ExitStack() as s3:
        s3.enter_context(s3_server(command))
        with serving(*serve) as gateway:
            require(tier_is(gateway, "ok"), "the check at start-up passed")
            for tokens in lengths:
                status = gateway.command("cache", "verify", "--tokens", str(tokens))
                require(status == 0, f"verify passes at {tokens} tokens")
            if not command:
                return
            s3.close()
            waits = [gateway.complete(token_ids(1100)).first_token_seconds for _ in range(12)]
            print("TTFT of 1,100 tokens as S3 goes away:", *(f"{wait:.2f}" for wait in waits))
            wait_for(lambda: tier_is(gateway, "degraded"), 30, "the tier is degraded")
            s3.enter_context(s3_server(command))
            began = time.monotonic()
            wait_for(lambda: gateway.complete(token_ids(50)) and tier_is(gateway, "ok"), 400, "ok")
            restarts = sum(engine["restarts"] for engine in gateway.engines)
            print(f"Recovered after {time.monotonic() - began:.1f} s, with {restarts} restarts")
            require(gateway.command("cache", "verify", "--tokens", "1024") == 0, "S3 works again")


def first_token(
    gateway: Gateway, prompt: list[int], **fields: object
) -> tuple[float, int, Logprobs]:
    """Return a request's TTFT in seconds, its cached tokens, and its first token's logprobs."""
    began = time.perf_counter()
    reply = gateway.call("/v1/completions", {"prompt": prompt, **FIRST_TOKEN, **fields})
    cached = (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return time.perf_counter() - began, cached, of_first_token(reply)


def check_faults(serve: list[str], tokens: int, command: str) -> None:
    prompts = [token_ids(tokens, seed) for seed in range(16)]
    with ExitStack() as s3:
        server = s3.enter_context(s3_server(command))
        assert server
        with serving(*serve) as gateway:
            require(tier_is(gateway, "ok"), "the check at start-up passed")
            cold = [first_token(gateway, prompt) for prompt in prompts]
            recompute_seconds = statistics.median(seconds for seconds, _, _ in cold)

            def ask_for(what: str, seconds: float) -> bool:
                """Resend prompts and check TTFT and logprobs. Return whether any hit a cache."""
                began, rows = time.monotonic(), []
                for prompt, (_, _, expected) in itertools.cycle(zip(prompts, cold, strict=True)):
                    at = time.monotonic() - began
                    if at > seconds:
                        break
                    ttft, cached, logprobs = first_token(gateway, prompt)
                    rows.append((at, ttft, cached, deviation(expected, logprobs)))
                extra = max(ttft for at, ttft, _, _ in rows if at > 1) - recompute_seconds
                gap = max(gap for _, _, _, gap in rows)
                share = statistics.fmean(cached for _, _, cached, _ in rows) / tokens
                print(f"{what}: {len(rows)} requests, {share:.0%} cached")
                require(gap <= TOLERANCE, f"{what}: logprobs are off by {gap:.2f} at most")
                require(extra < 0.2, f"{what}: after 1 s, at most {extra:.3f} s over recomputing")
                return share > 0

            time.sleep(2)
            require(ask_for("S3 works", 3), "requests load from S3")
            server.send_signal(signal.SIGSTOP)
            ask_for("S3 hangs", 3)
            server.send_signal(signal.SIGCONT)
            ask_for("S3 answers again", 3)
            s3.close()
            ask_for("S3 has stopped", 3)
            s3.enter_context(s3_server(command))
            ask_for("S3 has lost its chunks", 4)
            require(ask_for("S3 has been filled again", 3), "requests load from S3 again")
            scores = [
                gateway.call("/v1/completions", {"prompt": prompts[0], **SCORING}) for _ in "12"
            ]
            sums = [sum(reply["choices"][0]["logprobs"]["token_logprobs"][1:]) for reply in scores]
            require(
                math.isclose(*sums, rel_tol=1e-3), f"a stored prompt is scored alike twice: {sums}"
            )
            require(
                not any(engine["restarts"] for engine in gateway.engines), "no worker restarted"
            )


def check_disk(serve: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, serving(*serve, "--cache-dir", folder) as gateway:
        require(gateway.command("cache", "verify", "--tokens", "1024") == 0, "verify passes")
        with corrupting(Path(folder)):
            result = gateway.call("/cache/verify?tokens=1024", method="POST")
        gaps = [round(check["deviation"], 2) for check in result["checks"]]
        require("wrongly" in (result["failure"] or ""), f"corrupted chunks fail it, by {gaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("subject", choices=["s3", "disk", "faults"])
    parser.add_argument("--lengths", default="1024,4096,16384")
    parser.add_argument("--s3-command", help="runs the S3 server, so that it can be stopped")
    args, serve = parser.parse_known_args()
    if args.subject == "s3":
        check_s3(serve, list(map(int, args.lengths.split(","))), args.s3_command)
    elif args.subject == "faults":
        check_faults(serve, int(args.lengths.split(",")[-1]), args.s3_command)
    else:
        check_disk(serve)


if __name__ == "__main__":
    main()
