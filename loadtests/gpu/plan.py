"""Runs the line that `kvgate plan` prints, and compares its KV tokens with what vLLM finds.

Other arguments go to `kvgate plan`.
"""

import argparse
import json
import shlex
import subprocess

from engines.vllm.metrics import EngineMetrics
from loadtests.gpu.harness import require, serving, token_ids
from loadtests.routers import KVGATE

TOLERANCE = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--serve", default="", help="more flags for the line, in one word")
    args, flags = parser.parse_known_args()
    plan = json.loads(subprocess.check_output([*KVGATE, "plan", *flags, "--json"]))
    words = [*shlex.split(plan["command"])[2:], *shlex.split(args.serve)]
    doctor = subprocess.run([*KVGATE, "doctor", *words, "--port", "0"], check=False)
    require(doctor.returncode == 0, f"doctor passes {plan['command']}")
    with serving(*words) as gateway:
        gateway.complete(token_ids(100))
        found = (EngineMetrics.parse(gateway.read("/metrics")).kv_tokens or 0) // plan["workers"]
        planned = plan["kv_tokens_per_worker"]
        claim = f"it plans {planned:,} tokens a worker, and vLLM finds {found:,}"
        require(abs(planned - found) <= TOLERANCE * found, claim)


if __name__ == "__main__":
    main()
