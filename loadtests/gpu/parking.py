"""Times and checks parking, swaps and starts, with copies of MODEL on one GPU.

    python -m loadtests.gpu.parking MODEL {park,times} [--cycles 20] [FLAGS]

FLAGS go to `kvgate serve`: give `park` a RAM and an S3 tier. `times` needs a host or job with too
little RAM for six copies of the weights. Run `vllm serve MODEL` once before, to compile it.
"""

import argparse
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from random import Random
from statistics import median

import psutil

from engines.host.resources import GIB
from engines.process.tree import is_alive
from engines.vllm.logprobs import FIRST_TOKEN, Logprobs, deviation, of_first_token
from engines.vllm.metrics import EngineMetrics
from loadtests.gpu.harness import (
    Gateway,
    lists_models,
    require,
    serving_models,
    token_ids,
    wait_for,
)
from loadtests.gpu.on_demand import TOLERANCE_GIB, states
from loadtests.gpu.sleep import free_gib
from loadtests.routers import free_port

TIMED = 5
NAMES = "abcdef"
PAUSE_SECONDS = 2
# A worker on a slow host takes 20 idle seconds to pin the RAM for its weights and its tier.
PIN_SECONDS = 30
GROWTH_GIB = 0.1


def ttft(gateway: Gateway, model: str) -> float:
    return gateway.complete(token_ids(1000), model=model).first_token_seconds


def first_logprobs(gateway: Gateway, prompt: Sequence[int]) -> Logprobs:
    return of_first_token(gateway.call("/v1/completions", {"prompt": prompt, **FIRST_TOKEN}))


def report(what: str, seconds: Sequence[float]) -> float:
    print(f"{what}: median {median(seconds):.2f} s of", *(f"{s:.2f}" for s in seconds), flush=True)
    return median(seconds)


def copies(model: str, names: str) -> list[dict[str, object]]:
    return [{"model": model, "served_model_name": name} for name in names]


def park(model: str, flags: Sequence[str], cycles: int) -> None:
    free_at_first, short, long = free_gib(), token_ids(12, seed=1), token_ids(2100)
    with serving_models(copies(model, "a"), "--idle-park", "3600", *flags) as gateway:
        has_tiers = bool(gateway.engines[0]["cache"])
        if has_tiers:
            gateway.wait_for_tiers()
        expected = first_logprobs(gateway, short)
        gateway.complete(long)
        seconds, gaps, hits, ram_gib, gpu_gib = [], [], [], [], []
        for _ in range(cycles):
            gateway.call("/park?model=a", method="POST")
            family = psutil.Process(gateway.pid).children(recursive=True)
            ram_gib.append(sum(one.memory_full_info().uss for one in family) / GIB)
            gpu_gib.append(free_at_first - free_gib())
            seconds.append(ttft(gateway, "a"))
            gaps.append(deviation(expected, first_logprobs(gateway, short)))
            hits.append(gateway.complete(long).cached_tokens)
        print(
            "Parked, GiB of RAM:",
            *(f"{n:.2f}" for n in ram_gib),
            f"; of the GPU: {gpu_gib[-1]:.2f}",
        )
        require(report("From parked", seconds) <= 3, "a parked model answers in 3 s")
        require(max(gaps) == 0, f"the logprobs are the same, off by {max(gaps):g} at most")
        require(not has_tiers or min(hits) >= 2048, "the tiers keep their chunks")
        require(gpu_gib[-1] - gpu_gib[0] < GROWTH_GIB, "no GPU memory is lost")
        require(ram_gib[-1] - ram_gib[1] < GROWTH_GIB, "the processes' own RAM does not grow")
        require(not gateway.engines[0]["restarts"], "the worker was not restarted")
        gateway.call("/park?model=a", method="POST")
        family = psutil.Process(gateway.pid).children(recursive=True)
        assert gateway.pid
        psutil.Process(gateway.pid).kill()
        wait_for(lambda: not any(map(is_alive, family)), 60, "a kill has left no process")
        require(free_gib() > free_at_first - TOLERANCE_GIB, "the GPU's memory is free again")


def times(model: str, flags: Sequence[str], cycles: int) -> None:
    """Six models take turns. The first two starts profile the GPU's memory for the others."""
    plain_seconds = report("Plain vLLM", [plain_start_seconds(model)])
    with serving_models(copies(model, NAMES), "--on-demand", *flags) as gateway:
        starts, kv_tokens = [], []

        def start(name: str) -> None:
            starts.append(ttft(gateway, name))
            kv_tokens.append(kv_tokens_of(gateway, name))
            print(f"{name} starts in {starts[-1]:.1f} s with {kv_tokens[-1]} tokens", flush=True)

        start("a")
        wakes = []
        for _ in range(TIMED):
            gateway.call("/park?model=a", method="POST")
            wakes.append(ttft(gateway, "a"))
        require(report("From parked", wakes) <= 3, "a parked model answers in 3 s")
        time.sleep(PIN_SECONDS)
        start("b")
        time.sleep(PIN_SECONDS)
        swaps = [ttft(gateway, NAMES[turn % 2]) for turn in range(TIMED)]
        require(max(report("Swaps", swaps), swaps[0]) <= 1.5, "a swap takes 1.5 s, the first too")
        for name in NAMES[2:]:
            start(name)
        require(min(kv_tokens[2:]) >= max(kv_tokens[:2]) > 0, "the cache is no smaller")
        ratio = report("Later starts", starts[2:]) / plain_seconds
        require(ratio <= 0.6, f"a start takes {ratio:.2f} of plain vLLM's")
        waits = []
        for name in Random(0).choices(NAMES, k=cycles):
            time.sleep(PAUSE_SECONDS)
            waits.append(ttft(gateway, name))
        report("In random order", waits)
        print("They end", *states(gateway))
        require(max(waits) <= 5, f"the longest wait is {max(waits):.1f} s")


def kv_tokens_of(gateway: Gateway, model: str) -> int:
    lines = [line for line in gateway.read("/metrics").splitlines() if f'"{model}-0"' in line]
    return EngineMetrics.parse("\n".join(lines)).kv_tokens or 0


def plain_start_seconds(model: str) -> float:
    port = free_port()
    plain = Gateway(f"http://127.0.0.1:{port}")
    command = ["vllm", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    began = time.perf_counter()
    with ExitStack() as stack:
        stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        wait_for(lambda: lists_models(plain), 900, "vLLM is up")
        plain.call("/v1/completions", {"prompt": token_ids(1000), "max_tokens": 1})
        return time.perf_counter() - began


def main() -> None:
    checks = {check.__name__: check for check in (park, times)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("check", choices=checks)
    parser.add_argument("--cycles", type=int, default=20)
    args, flags = parser.parse_known_args()
    checks[args.check](args.model, flags, args.cycles)


if __name__ == "__main__":
    main()
