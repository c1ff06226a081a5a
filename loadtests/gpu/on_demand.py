"""Checks that three on-demand copies of MODEL take turns on one GPU, and then leave it empty.

Other arguments go to `kvgate serve`.
"""

import argparse

from loadtests.gpu.harness import (
    Gateway,
    require,
    serving_models,
    token_ids,
    wait_for,
    write_config,
)
from loadtests.gpu.sleep import free_gib

STOP_SECONDS = 60
# What a GPU may still lack of its free memory once every engine has ended.
TOLERANCE_GIB = 0.2


def states(gateway: Gateway) -> list[str]:
    return [engine["state"] for engine in gateway.engines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    models = [{"model": args.model, "served_model_name": name} for name in "abc"]
    models[1]["engine_args"] = "--no-enable-sleep-mode"
    prompt, free_at_first = token_ids(12, seed=1), free_gib()
    with serving_models(models, "--on-demand", *flags) as gateway:
        texts = set()
        for name in "abca":
            reply = gateway.complete(prompt, 8, model=name)
            texts.add(reply.text)
            print(f"{name}: first token after {reply.first_token_seconds:.1f} s", flush=True)
        require(len(texts) == 1, "all give the same answer")
        found = states(gateway)
        require(found == ["ready", "stopped", "asleep"], f"each made room in its own way: {found}")
        require(gateway.engines[0]["sleep"]["wakes"] == 1, "the first was woken, not started again")
        # idle_stop is set only now, so that it can't stop a model that ought to make room.
        assert gateway.config
        write_config(gateway.config, [model | {"idle_stop": 1} for model in models])
        require(gateway.command("reload") == 0, "a reload sets idle_stop")
        wait_for(lambda: set(states(gateway)) == {"stopped"}, STOP_SECONDS, "all have stopped")
        require(free_gib() > free_at_first - TOLERANCE_GIB, "the GPU's memory is free again")


if __name__ == "__main__":
    main()
