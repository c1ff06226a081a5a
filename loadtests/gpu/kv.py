"""Compares a capture with transformers' own K and V.

Run it where transformers is installed. Other arguments go to `kvgate kv capture`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from engines.vllm.kv_dump import Array
from gateway import kv
from loadtests.gpu.harness import conclude, require
from loadtests.routers import KVGATE

PROMPT = " ".join(f"On day {day} the keeper lit {day * 3} lamps." for day in range(13))
FLOAT32_LIMIT = 1e-3
# In 16 bits, rounding errors grow with each layer in any program. So KV captured from vLLM may
# differ from a float32 run by twice as much as transformers' 16-bit KV does, but by under 10%.
# A wrong KV layout gives an error near 100%.
ROUNDING_FACTOR, MAX_SHARE = 2, 0.1
_REFERENCE = """
import sys, torch, transformers
from safetensors.torch import load_file, save_file
model, capture, dtype, output = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
with torch.no_grad():
    cache = model(load_file(capture, device)["token_ids"][None], use_cache=True).past_key_values
tensors = [[layer.keys[0], layer.values[0]] for layer in cache.layers]
stacked = torch.stack([tensor.transpose(0, 1) for pair in tensors for tensor in pair])
save_file({"kv": stacked.float().contiguous().cpu()}, output)
"""


def reference(python: str | Path, capture: Path, dtype: str = "float32") -> Array:
    """Recompute a captured prompt's KV with transformers, as one array: K then V for each layer."""
    model = kv.load(capture).metadata["model"]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "reference")
        subprocess.run([python, "-c", _REFERENCE, model, capture, dtype, output], check=True)
        return load_file(output)["kv"]


def stacked(capture: kv.Capture) -> Array:
    pairs = zip(capture.keys, capture.values, strict=True)
    return np.stack([tensor for pair in pairs for tensor in pair], dtype=np.float32)


def _worst_share(tensors: Array, exact: Array) -> float:
    norm = np.linalg.norm
    return max(float(norm(a - b) / norm(b)) for a, b in zip(tensors, exact, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "capture.safetensors")
        command = ["kv", "capture", args.model, "--prompt", PROMPT, "-o", str(path), *flags]
        subprocess.run([*KVGATE, *command], check=True)
        capture, exact = kv.load(path), reference(sys.executable, path)
        if (dtype := capture.metadata["dtype"]) == "float32":
            error = np.abs(stacked(capture) - exact).max()
            require(error < FLOAT32_LIMIT, f"in float32, no number is off by over {error:.2g}")
        else:
            ours = _worst_share(stacked(capture), exact)
            theirs = _worst_share(reference(sys.executable, path, dtype), exact)
            claim = f"in {dtype}, the worst layer is off by {ours:.1%}; transformers' {theirs:.1%}"
            require(ours < min(ROUNDING_FACTOR * theirs, MAX_SHARE), claim)
    conclude()


if __name__ == "__main__":
    main()
