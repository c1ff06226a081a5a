"""Checks the KV tiers on real engines. Arguments that it does not know go to `kvgate serve`.

s3:    verify at several lengths; with --s3-command, also an outage and the recovery from it.
disk:  verify passes on a folder, and fails once its chunks are corrupted.
"""

import argparse
import os
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loadtests.gpu.harness import Gateway, require, serving, token_ids, wait_for


@contextmanager
def s3_server(command: str | None) -> Iterator[None]:
    if not command:
        yield
        return
    with subprocess.Popen(shlex.split(command), stderr=subprocess.DEVNULL) as server:
        try:
            time.sleep(2)
            yield
        finally:
            server.kill()


@contextmanager
def corrupting(folder: Path) -> Iterator[None]:
    """Shuffle each new chunk's values about, keeping its size, so that it still loads."""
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


def check_disk(serve: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, serving(*serve, "--cache-dir", folder) as gateway:
        require(gateway.command("cache", "verify", "--tokens", "1024") == 0, "verify passes")
        with corrupting(Path(folder)):
            result = gateway.call("/cache/verify?tokens=1024", method="POST")
        gaps = [round(check["deviation"], 2) for check in result["checks"]]
        require("wrongly" in (result["failure"] or ""), f"corrupted chunks fail it, by {gaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("subject", choices=["s3", "disk"])
    parser.add_argument("--lengths", default="1024,4096,16384")
    parser.add_argument("--s3-command", help="runs the S3 server, so that it can be stopped")
    args, serve = parser.parse_known_args()
    if args.subject == "s3":
        check_s3(serve, list(map(int, args.lengths.split(","))), args.s3_command)
    else:
        check_disk(serve)


if __name__ == "__main__":
    main()
