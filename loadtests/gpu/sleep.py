"""Checks sleep, wake and swapping, with two copies of MODEL that do not fit on the GPU together.

Other arguments go to `kvgate serve`. With --cache-ram, only `a` gets LMCache.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from typing import Any

from engines.host.nvml import free_bytes
from engines.host.resources import GIB
from loadtests.gpu.harness import Gateway, require, serving_models, token_ids

ALLOWED_EXTRA_SECONDS = 0.1
CYCLES = 3


def engine(gateway: Gateway, model: str) -> dict[str, Any]:
    return next(each for each in gateway.engines if model in each["serving_models"])


def free_gib() -> float:
    return (free_bytes("0") or 0) / GIB


def check_wakes(gateway: Gateway, model: str, level: int) -> None:
    # A prompt shorter than a block is never cached, so it is computed the same way each time.
    short = token_ids(12, seed=1)
    expected = gateway.complete(short, 24, model=model).text
    prefill = median(
        gateway.complete(token_ids(1000), model=model).first_token_seconds for _ in range(3)
    )
    extras = []
    for _ in range(CYCLES):
        before, began = free_gib(), time.perf_counter()
        gateway.call(f"/sleep?model={model}&level={level}", method="POST")
        slept, freed = time.perf_counter() - began, free_gib() - before
        ttft = gateway.complete(token_ids(1000), model=model).first_token_seconds
        wake = engine(gateway, model)["sleep"]["wake_seconds"]
        extras.append(ttft - wake - prefill)
        print(
            f"{model}, level {level}: slept in {slept:.2f} s and freed {freed:.1f} GiB; TTFT "
            f"{ttft:.3f} = wake {wake:.3f} + prefill {prefill:.3f} + {extras[-1]:.3f} s"
        )
        require(gateway.complete(short, 24, model=model).text == expected, "the same output")
        require(freed > 1, "memory was freed")
    require(median(extras) < ALLOWED_EXTRA_SECONDS, "the first token follows the wake closely")


def check_cache_survives(gateway: Gateway) -> None:
    prompt = token_ids(2100)
    _, warm = (gateway.complete(prompt, model="a") for _ in range(2))
    for level in (1, 2):
        gateway.call(f"/sleep?model=a&level={level}", method="POST")
        again = gateway.complete(prompt, model="a")
        require(again.cached_tokens >= 2048, f"LMCache's RAM serves a hit after level {level}")
        print(f"The same first token as from the GPU's cache: {again.text == warm.text}")
    if engine(gateway, "a")["cache"]["tiers"] != ["ram"]:
        for tokens in ("4096", "16384"):
            verify = gateway.command("cache", "verify", "--model", "a", "--tokens", tokens)
            require(verify == 0, "the shared tier answers rightly after those sleeps")


def check_swaps(gateway: Gateway, seconds: float) -> None:
    deadline, wakes = time.monotonic() + seconds, engine(gateway, "a")["sleep"]["wakes"]

    def client(model: str) -> list[float]:
        waits = []
        while time.monotonic() < deadline:
            waits.append(gateway.complete(token_ids(300), 16, model=model).first_token_seconds)
        return waits

    with ThreadPoolExecutor(8) as pool:
        lanes = list(pool.map(client, "ab" * 4))
    swaps = engine(gateway, "a")["sleep"]["wakes"] - wakes
    for model, own in (("a", lanes[::2]), ("b", lanes[1::2])):
        waits = [wait for lane in own for wait in lane]
        print(
            f"{model}: {len(waits)} requests, TTFT median {median(waits):.3f}, max {max(waits):.2f}"
        )
    require(swaps > 1, f"no request failed while each model woke {swaps} times in {seconds:g} s")
    require(not any(each["restarts"] for each in gateway.engines), "no worker was restarted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=30, help="of swapping under traffic")
    args, serve = parser.parse_known_args()
    common = {"model": args.model, "gpu_memory_utilization": 0.7}
    models = [
        common | {"served_model_name": "a"},
        common | {"served_model_name": "b", "no_cache": True},
    ]
    with serving_models(models, *serve) as gateway:
        for model in "ba":
            for level in (1, 2):
                check_wakes(gateway, model, level)
        if engine(gateway, "a")["cache"]:
            check_cache_survives(gateway)
        check_swaps(gateway, args.seconds)


if __name__ == "__main__":
    main()
