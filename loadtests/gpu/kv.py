"""Compares a capture with transformers' own K and V.

Run it where transformers is installed. Arguments that it does not know go to `kvgate kv capture`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from loadtests.gpu.harness import KVGATE, conclude, require

PROMPT = " ".join(f"On day {day} the keeper lit {day * 3} lamps." for day in range(13))
# By the engine's dtype. In 16 bits the two programs round differently, layer upon layer, so the
# error is taken as a share of the tensor's own size; a wrong layout is off by more than 1.
LIMITS = {"float32": ("largest error", 1e-3), "16 bits": ("relative error", 0.1)}
_COMPARE = """
import sys, torch, transformers
from safetensors import safe_open
with safe_open(sys.argv[2], "pt") as file:
    exact = file.metadata()["dtype"] == "float32"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).to(device).float()
    with torch.no_grad():
        cache = model(file.get_tensor("token_ids")[None].to(device), use_cache=True).past_key_values
    errors = []
    for number, layer in enumerate(cache.layers):
        for kind in ("keys", "values"):
            theirs = getattr(layer, kind)[0].transpose(0, 1).cpu()
            gap = file.get_tensor(f"layers.{number}.{kind}").float() - theirs
            errors.append(gap.abs().max() if exact else gap.norm() / theirs.norm())
print("float32" if exact else "16 bits", float(torch.stack(errors).max()))
"""


def compare(python: str | Path, model: str, capture: Path) -> tuple[str, float]:
    """The capture's precision, and its worst error in any layer."""
    said = subprocess.check_output([python, "-c", _COMPARE, model, capture], text=True)
    precision, _, error = said.splitlines()[-1].rpartition(" ")
    return precision, float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "capture.safetensors")
        capture = ["kv", "capture", args.model, "--prompt", PROMPT, "-o", str(path), *flags]
        subprocess.run([*KVGATE, *capture], check=True)
        precision, error = compare(sys.executable, args.model, path)
    measure, limit = LIMITS[precision]
    require(error < limit, f"in {precision}, the {measure} is {error:.2g}, under {limit:g}")
    conclude()


if __name__ == "__main__":
    main()
