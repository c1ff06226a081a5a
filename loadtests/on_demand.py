"""Measures what a gateway costs while all of its models are stopped.

Other arguments go to `kvgate serve`, such as `--config FILE`.
"""

import argparse
import statistics
import time

import psutil

from loadtests.gpu.harness import require, serving

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--idle-seconds", type=float, default=10)
    args, flags = parser.parse_known_args()
    rounds = []
    for _ in range(ROUNDS):
        began = time.monotonic()
        with serving("--on-demand", *flags):
            start_seconds = time.monotonic() - began
            [gateway] = psutil.Process().children()
            cpu_percent = gateway.cpu_percent(args.idle_seconds)
            require(not gateway.children(), "no engine runs")
            rounds.append((start_seconds, cpu_percent, gateway.memory_info().rss / 1e6))
    start_seconds, cpu_percent, megabytes = map(statistics.median, zip(*rounds, strict=True))
    print(f"Started in {start_seconds:.1f} s; idle, {cpu_percent:.1f}% CPU and {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
