"""Compares fixed memory shares with kvcached, for bursts sent to copies of MODEL on one GPU.

Other arguments go to `kvgate serve`.
"""

import argparse

from rich.console import Console

from engines.host.nvml import free_bytes
from engines.host.resources import GIB
from loadtests.gpu.harness import require, serving_models
from loadtests.report import Summary, table
from loadtests.workloads import Shape, bursts

# Prefix caching and the gateway's queue are switched off, so that only memory sharing is measured.
PLAIN = ("--no-enable-prefix-caching", "--routing-logic", "roundrobin")
# The requests per second within a burst of the `bursts` workload, before its rate is scaled.
BURST_RATE = 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--copies", type=int, default=2)
    parser.add_argument("--rates", default="4,20", help="requests a second within a burst")
    parser.add_argument("--burst-seconds", type=float, default=10)
    parser.add_argument("--kinds", default="static,kvcached")
    args, serve = parser.parse_known_args()
    names = tuple(f"copy{number}" for number in range(args.copies))
    seconds = 2 * args.burst_seconds * args.copies
    for kind in args.kinds.split(","):
        common = {"model": args.model, "kvcached": kind == "kvcached"}
        models = [common | {"served_model_name": name} for name in names]
        summaries: dict[str, Summary] = {}
        with serving_models(models, *PLAIN, *serve) as gateway:
            gateway.replay(
                bursts(Shape(args.copies, models=names), answer=8)
            )  # Warm the workers up.
            print(f"Idle, {(free_bytes('0') or 0) / GIB:.1f} GiB of the GPU are free")
            for rate in args.rates.split(","):
                shape = Shape(seconds, float(rate) / BURST_RATE, seed=1, models=names)
                summaries[f"{rate}/s"] = gateway.replay(bursts(shape))
            Console().print(table(summaries, kind))
            require(not any(each.failures for each in summaries.values()), "no request failed")


if __name__ == "__main__":
    main()
