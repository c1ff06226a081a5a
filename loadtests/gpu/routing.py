"""The default policy against round robin, on two real engines that share the first GPU.

Both policies get the same conversations, from empty caches. Arguments that it does not know go to
`vllm serve`.
"""

import argparse
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from rich.console import Console

from loadtests.gpu.harness import Gateway, require, serving, token_ids, wait_for
from loadtests.report import Summary, table
from loadtests.routers import free_port
from loadtests.workloads import Shape, named


@contextmanager
def engine(arguments: list[str]) -> Iterator[Gateway]:
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"]
    flags += ["--disable-uvicorn-access-log", "--gpu-memory-utilization", "0.4"]
    environment = os.environ | {"VLLM_SERVER_DEV_MODE": "1"}  # to empty its cache
    with subprocess.Popen(["vllm", "serve", *arguments, *flags], env=environment) as process:
        try:
            yield Gateway(f"http://127.0.0.1:{port}")
        finally:
            process.terminate()


def is_up(server: Gateway) -> bool:
    with suppress(OSError):
        return bool(server.call("/v1/models"))
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--workload", default="agents")
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--rate", type=float, default=0.6)
    parser.add_argument("--max-prompt-tokens", type=int, default=20_000)
    args, vllm = parser.parse_known_args()
    shape = Shape(args.seconds, args.rate, max_prompt_tokens=args.max_prompt_tokens)
    conversations = list(filter(None, named(args.workload, shape)))
    pieces = {piece for each in conversations for m in each[-1].messages for piece in m.pieces}
    print(f"{len(conversations)} conversations hold {sum(size for _, size in pieces):,} tokens")

    summaries: dict[str, Summary] = {}
    with ExitStack() as stack:
        engines = [stack.enter_context(engine(vllm)) for _ in range(2)]
        wait_for(lambda: all(map(is_up, engines)), 900, "the engines are up")
        backends = ("--static-backends", ",".join(server.url for server in engines))
        for logic in ("kvaware", "roundrobin"):
            for server in engines:
                server.call("/v1/completions", {"prompt": token_ids(4000), "max_tokens": 8})
                server.call("/reset_prefix_cache", method="POST")
            with serving(*backends, "--routing-logic", logic) as gateway:
                summaries[logic] = summary = gateway.replay(conversations)
                require(not summary.failures, f"no request failed with {logic}")
                for each in gateway.engines:
                    print("Learnt:", each["prefill_tokens_per_second"], each["cached_tokens"])
    Console().print(table(summaries, args.workload))


if __name__ == "__main__":
    main()
