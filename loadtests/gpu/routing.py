"""Compares kvgate with other routers on real engines.

Every router gets the same conversations, from empty caches. Other arguments go to `vllm serve`.
"""

import argparse
import json
import os
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path

import uvloop
from rich.console import Console

from engines.errors import SetupError
from engines.vllm.metrics import EngineMetrics
from loadtests import comparison, report, routers
from loadtests.gpu.harness import CheckFailed, Gateway, conclude, require, wait_for
from loadtests.replay import Client, Run, replay
from loadtests.traces import named
from loadtests.workloads import Call, Conversation, Message, Shape

START_SECONDS = 900
# The engines on one GPU divide this share of its memory between them.
GPU_MEMORY_SHARE = 0.8
WARM_UP_REQUESTS = 4
WARM_UP_TOKENS = 4000
# With this endpoint, vLLM binds a free port at VLLM_HOST_IP and names it at /kv_event_sources.
_KV_EVENTS = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": "tcp://*:0"}


def start_engine(stack: ExitStack, gpu: str, arguments: Sequence[str]) -> Gateway:
    port = routers.free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--served-model-name", routers.MODEL]
    flags += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "VLLM_HOST_IP": "127.0.0.1"}
    # vLLM's dev mode adds the route /reset_prefix_cache.
    environment |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": "", "VLLM_NO_USAGE_STATS": "1"}
    try:
        process = subprocess.Popen(["vllm", "serve", *arguments, *flags], env=environment)
    except FileNotFoundError:
        raise SetupError("There is no vllm on PATH.", "Install kvgate's `vllm` extra.") from None
    stack.enter_context(process)
    stack.callback(process.terminate)
    engine = Gateway(f"http://127.0.0.1:{port}")

    def is_up() -> bool:
        if process.poll() is not None:
            raise CheckFailed("FAILED: an engine did not start; its log is above")
        with suppress(OSError):
            return bool(engine.call("/v1/models"))
        return False

    wait_for(is_up, START_SECONDS, "an engine is up")
    return engine


def kv_events_of(engines: Sequence[Gateway]) -> routers.KvEvents:
    try:
        endpoints = [engine.call("/kv_event_sources")["0"]["endpoint"] for engine in engines]
    except (OSError, KeyError):
        raise SetupError(
            "This vLLM does not say where it publishes KV events.",
            "Use vLLM 0.32 or newer, or leave vllm-router-kv out of --routers.",
        ) from None
    block_tokens = EngineMetrics.parse(engines[0].read("/metrics")).block_tokens
    assert block_tokens
    return routers.KvEvents(endpoints, block_tokens)


def warm_up(engine: Gateway, tokens: int) -> None:
    """Have the engine compile its chat template and kernels, so that no router pays for that."""
    prompts = [Message.of("user", number, tokens) for number in range(WARM_UP_REQUESTS)]
    summary = engine.replay([[Call(0, (prompt,), 8, routers.MODEL)] for prompt in prompts])
    if summary.failures:
        raise CheckFailed(f"FAILED: an engine refused its warm-up: {summary.failures}")


def empty_cache(engine: Gateway) -> None:
    # vLLM keeps its cache while a request still runs, and then answers {"success": false}.
    def is_emptied() -> bool:
        return bool((engine.call("/reset_prefix_cache", method="POST") or {}).get("success", True))

    wait_for(is_emptied, 60, "an engine has emptied its prefix cache")


async def measure(name: str, command: str, conversations: list[Conversation]) -> Run:
    async with (
        routers.started(command) as router,
        aclosing(Client(router.url, routers.KEY)) as client,
    ):
        client.model = routers.MODEL
        with report.progress(name, conversations) as advance:
            return await replay(conversations, client.send, on_result=advance)


def _parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    routers.add_option(parser)
    parser.add_argument("--workload", default="agents,documents", help="one, or a comma list")
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    parser.add_argument(
        "--gpus",
        default=f"{first_gpu},{first_gpu}",
        help="a GPU for each engine, named as in CUDA_VISIBLE_DEVICES; default: two on the first",
    )
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--rate", type=float, help="default: 0.3 for each GPU, which suits an H100")
    parser.add_argument("--max-prompt-tokens", type=int, default=20_000)
    parser.add_argument("--plot", type=Path)
    return parser.parse_known_args()


def main() -> None:
    args, vllm = _parse_arguments()
    if args.plot:
        report.require_plotting()
    gpus = args.gpus.split(",")
    rate = args.rate or 0.3 * len(set(gpus))
    shape = Shape(args.seconds, rate, max_prompt_tokens=args.max_prompt_tokens)
    workloads = {Path(name).stem: named(name, shape) for name in args.workload.split(",")}
    needs_events = any(map(routers.follows_kv_events, args.routers))
    if needs_events:
        # --enable-scale-out adds the route at which vllm-router has each prompt tokenized.
        vllm += ["--kv-events-config", json.dumps(_KV_EVENTS), "--enable-scale-out"]
    if not any(word.startswith("--gpu-memory-utilization") for word in vllm):
        vllm += ["--gpu-memory-utilization", f"{GPU_MEMORY_SHARE / max(map(gpus.count, gpus)):.2f}"]

    results = {}
    with ExitStack() as stack:
        # An engine measures its GPU's free memory as it starts, so they start one after another.
        engines = [start_engine(stack, gpu, vllm) for gpu in gpus]
        events = kv_events_of(engines) if needs_events else None
        for engine in engines:
            warm_up(engine, min(WARM_UP_TOKENS, args.max_prompt_tokens))
        for workload, conversations in workloads.items():
            runs = {}
            for name in args.routers:
                for engine in engines:
                    empty_cache(engine)
                command = routers.command(name, [engine.url for engine in engines], events)
                runs[name] = uvloop.run(measure(name, command, conversations))
            results[workload] = report.summarize(runs)
    # The tables come last, since the engines write their logs to the same terminal.
    for workload, summaries in results.items():
        Console().print(report.table(summaries, workload))
        for name, summary in summaries.items():
            require(not summary.failures, f"no request of {workload} failed with {name}")
    comparison.show(results, f"{len(gpus)} real vLLM engines", args.plot)
    conclude()


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        raise SystemExit(str(error)) from None
