"""Checks that three on-demand copies of MODEL take turns on one GPU, and then leave it empty.

Other arguments go to `kvgate serve`.
"""

import argparse

from loadtests.gpu.harness import Gateway, require, serving_models, token_ids, wait_for
from loadtests.gpu.sleep import free_gib

STOP_SECONDS = 60
# What a GPU may still lack of its free memory once every engine has ended.
TOLERANCE_GIB = 0.2


def states(gateway: Gateway) -> list[str]:
    return [engine["state"] for engine in gateway.engines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--idle-stop", type=float, default=120, help="more than two starts take")
    args, flags = parser.parse_known_args()
    models = [{"model": args.model, "served_model_name": name} for name in "abc"]
    models[1]["engine_args"] = "--no-enable-sleep-mode"
    prompt, free_at_first = token_ids(12, seed=1), free_gib()
    with serving_models(models, "--on-demand", f"--idle-stop={args.idle_stop}", *flags) as gateway:
        texts = set()
        for name in "abca":
            reply = gateway.complete(prompt, 8, model=name)
            texts.add(reply.text)
            print(f"{name}: first token after {reply.first_token_seconds:.1f} s", flush=True)
        require(len(texts) == 1, "all give the same answer")
        found = states(gateway)
        require(found == ["ready", "stopped", "asleep"], f"each made room in its own way: {found}")
        require(gateway.engines[0]["sleep"]["wakes"] == 1, "the first was woken, not started again")
        seconds = args.idle_stop + STOP_SECONDS
        wait_for(lambda: set(states(gateway)) == {"stopped"}, seconds, "all have stopped")
        require(free_gib() > free_at_first - TOLERANCE_GIB, "the GPU's memory is free again")


if __name__ == "__main__":
    main()
