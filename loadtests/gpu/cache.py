"""Checks the KV tiers on real engines. Arguments that it does not know go to `kvgate serve`.

s3:       verify at several lengths; with --s3-command, also an outage and the recovery from it.
disk:     verify passes on a folder, and fails once its chunks are corrupted.
faults:   under traffic, S3 hangs, loses its chunks and stops, and the cache server is killed. The
          GPU's cache and the RAM tier must each hold under 8 prompts of the last of --lengths.
pitfalls: the requests and events that are known to break LMCache. The last of --lengths must
          exceed the RAM tier, and the GPU's cache must hold under 2 such prompts.
own:      the same requests, with in-process LMCache from --kv-transfer-config and no tier flag.

For faults and pitfalls, the server of --s3-command must be empty each time that it starts.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from loadtests.gpu.faults import check_faults
from loadtests.gpu.harness import S3Server, require, serving, token_ids, wait_for
from loadtests.gpu.pitfalls import check_own_connector, check_pitfalls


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


def check_s3(serve: list[str], lengths: list[int], s3: S3Server | None) -> None:
    with serving(*serve) as gateway:
        require(gateway.tier_is("ok"), "the check at start-up passed")
        for tokens in lengths:
            status = gateway.command("cache", "verify", "--tokens", str(tokens))
            require(status == 0, f"verify passes at {tokens} tokens")
        if not s3:
            return
        s3.stop()
        waits = [gateway.complete(token_ids(1100)).first_token_seconds for _ in range(12)]
        print("TTFT of 1,100 tokens as S3 goes away:", *(f"{wait:.2f}" for wait in waits))
        wait_for(lambda: gateway.tier_is("degraded"), 30, "the tier is degraded")
        s3.start()
        began = time.monotonic()
        wait_for(lambda: gateway.complete(token_ids(50)) and gateway.tier_is("ok"), 400, "ok")
        restarts = sum(engine["restarts"] for engine in gateway.engines)
        print(f"Recovered after {time.monotonic() - began:.1f} s, with {restarts} restarts")
        require(gateway.command("cache", "verify", "--tokens", "1024") == 0, "S3 works again")


def check_disk(serve: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, serving(*serve, "--cache-dir", folder) as gateway:
        require(gateway.command("cache", "verify", "--tokens", "1024") == 0, "verify passes")
        with corrupting(Path(folder)):
            result = gateway.call("/cache/verify?tokens=1024", method="POST")
        gaps = [round(check["deviation"], 2) for check in result["checks"]]
        require("missed" in (result["failure"] or ""), f"corrupted chunks miss, and move {gaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("subject", choices=["s3", "disk", "faults", "pitfalls", "own"])
    parser.add_argument("--lengths", default="1024,4096,16384")
    parser.add_argument("--s3-command", help="runs the S3 server, so that it can be stopped")
    args, serve = parser.parse_known_args()
    lengths = list(map(int, args.lengths.split(",")))
    with S3Server(args.s3_command) if args.s3_command else nullcontext() as s3:
        if args.subject == "s3":
            check_s3(serve, lengths, s3)
        elif args.subject == "disk":
            check_disk(serve)
        elif args.subject == "own":
            check_own_connector(serve, lengths[-1])
        elif not s3:
            parser.error(f"{args.subject} needs --s3-command")
        elif args.subject == "faults":
            check_faults(serve, lengths[-1], s3)
        else:
            check_pitfalls(serve, lengths[-1], s3)


if __name__ == "__main__":
    main()
