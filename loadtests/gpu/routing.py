"""Compares the default policy with round robin, on two real engines that share the first GPU.

Both policies get the same conversations, from empty caches. Other arguments go to `vllm serve`.
"""

import argparse

from rich.console import Console

from loadtests.gpu.harness import require, serving_afresh, two_engines
from loadtests.report import Summary, table
from loadtests.workloads import Shape, named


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
    with two_engines(vllm) as engines:
        for logic in ("kvaware", "roundrobin"):
            with serving_afresh(engines, logic) as gateway:
                summaries[logic] = summary = gateway.replay(conversations)
                require(not summary.failures, f"no request failed with {logic}")
                for each in gateway.engines:
                    print("Learnt:", each["prefill_tokens_per_second"], each["cached_tokens"])
    Console().print(table(summaries, args.workload))


if __name__ == "__main__":
    main()
