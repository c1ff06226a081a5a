"""Makes vLLM's ExampleConnector write a prompt's K and V to disk, and reads the files back."""

import json
import platform
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from engines.errors import SetupError
from engines.models.hf_config import kv_heads
from engines.versions import release
from engines.vllm import flags as vllm_flags
from engines.vllm.client import EngineClient

Array = NDArray[np.floating[Any]]

DEFAULT_MAX_TOKENS = 8192
CALL_SECONDS = 3600
_BATCH_FLAG = "--max-num-batched-tokens"
_LAYER = re.compile(r"\.(\d+)\.")
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def engine_arguments(given: Sequence[str], folder: Path) -> list[str]:
    """Return the vLLM flags for a capture.

    The connector saves the KV cache after the first step, so one step must prefill the prompt.
    """
    flags = vllm_flags.group(given)
    if vllm_flags.gpus_per_worker(flags) > 1:
        raise SetupError("A capture can't join the parts of a split model.", "Use one GPU.")
    extra = {"shared_storage_path": str(folder)}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    return [
        *("--max-model-len", "auto", _BATCH_FLAG, str(DEFAULT_MAX_TOKENS), "--max-num-seqs", "1"),
        *given,
        *("--enforce-eager", "--no-enable-prefix-caching", "--kv-transfer-config"),
        json.dumps(connector | {"kv_connector_extra_config": extra}),
    ]


def engine_environment(*, on_gpu: bool) -> dict[str, str]:
    """On a GPU, use vLLM's V1 model runner, and keep Triton from rounding float32 to TF32."""
    return {"VLLM_USE_V2_MODEL_RUNNER": "0", "TRITON_F32_DEFAULT": "ieee"} if on_gpu else {}


@dataclass(frozen=True)
class Dump:
    """A prompt's K and V. Each layer has an array of the shape [tokens, kv_heads, head_dim]."""

    keys: list[Array]
    values: list[Array]
    dtype: str


@dataclass(frozen=True)
class Dumper:
    """Gets K and V from a running vLLM that was started with `engine_arguments`."""

    client: EngineClient
    command: Sequence[str]
    folder: Path
    config: Mapping[str, Any]
    vllm: str
    block_tokens: int
    on_gpu: bool

    async def call(self, path: str, body: Mapping[str, Any]) -> Any:
        status, reply = await self.client.call("POST", path, body, CALL_SECONDS)
        if status != 200:
            message = reply[:400].decode(errors="replace")
            raise SetupError(f"vLLM answered {status}: {message}", "Fix the prompt.")
        return json.loads(reply)

    async def dump(self, tokens: Sequence[int]) -> Dump:
        # The connector saves only whole blocks and leaves out the last token, so the prompt is
        # padded. Attention is causal, so the padding does not change the prompt's K and V.
        padded = [*tokens, *[tokens[-1]] * (-len(tokens) % self.block_tokens + 1)]
        given = vllm_flags.value_of(vllm_flags.group(self.command), _BATCH_FLAG)
        limit = vllm_flags.token_count(_BATCH_FLAG, given)
        if len(padded) > (limit or 0):
            cause = f"A prompt has {len(tokens)} tokens, too many for one step."
            raise SetupError(cause, f"Add {_BATCH_FLAG} {len(padded)}.")
        await self.call("/v1/completions", {"prompt": padded, "max_tokens": 1})
        files = {_layer_of(path): path for path in self.folder.glob("*/*.safetensors")}
        if sorted(files) != list(range(self.config.get("num_hidden_layers") or -1)) or not files:
            raise self._unknown_layout(f"it saved {len(files)} layers, unlike the config")
        dump = Dump([], [], "")
        for _, path in sorted(files.items()):
            stored, dtype = self._read(path)
            keys, values = self._split(stored, len(padded) - 1, dtype)
            dump.keys.append(np.ascontiguousarray(keys[: len(tokens)]))
            dump.values.append(np.ascontiguousarray(values[: len(tokens)]))
        # Delete the saved K and V, or vLLM would load them for a later prompt as a cache hit.
        shutil.rmtree(files[0].parent)
        return Dump(dump.keys, dump.values, dtype)

    def _read(self, path: Path) -> tuple[Array, str]:
        [(_, tensor)] = safetensors.deserialize(path.read_bytes())
        if not (dtype := _DTYPES.get(tensor["dtype"])):
            raise self._unknown_layout(f"its numbers are {tensor['dtype']}")
        if dtype == "bfloat16":
            # NumPy has no bfloat16. A bfloat16 is the upper 16 bits of a float32.
            halves = np.frombuffer(tensor["data"], np.uint16)
            return (halves.astype(np.uint32) << 16).view(np.float32).reshape(tensor["shape"]), dtype
        return np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"]), dtype

    def _split(self, stored: Array, tokens: int, dtype: str) -> tuple[Array, Array]:
        """Split a layer into K and V. Only layouts checked against transformers are accepted."""
        heads, head_dim = kv_heads(self.config)
        block = self.block_tokens
        build = "gpu" if self.on_gpu else f"{platform.machine()} {dtype}"
        layout = release(self.vllm)[:2], build, stored.shape
        if layout == ((0, 25), "gpu", (tokens, 2, heads, head_dim)):
            return stored[:, 0], stored[:, 1]
        if layout == ((0, 33), "gpu", (tokens, heads, 2 * head_dim)):
            return stored[..., :head_dim], stored[..., head_dim:]
        if layout == ((0, 32), "x86_64 float32", (tokens, heads, 2 * head_dim)):
            # vLLM's CPU backend does not store the data in the order that the shape suggests.
            # Within a block, each head holds K transposed and then V.
            blocks = stored.reshape(-1, block, heads, 2 * head_dim).swapaxes(1, 2)
            halves = blocks.reshape(-1, heads, 2, block * head_dim)
            keys = halves[:, :, 0].reshape(-1, heads, head_dim, block).transpose(0, 3, 1, 2)
            values = halves[:, :, 1].reshape(-1, heads, block, head_dim).swapaxes(1, 2)
            return keys.reshape(tokens, heads, head_dim), values.reshape(tokens, heads, head_dim)
        raise self._unknown_layout(f"it is {list(stored.shape)} of {dtype}")

    def _unknown_layout(self, what: str) -> SetupError:
        return SetupError(
            f"kvgate does not know the KV layout of this model on vLLM {self.vllm}: {what}.",
            "Use --install-engine, the default dtypes, and a model with ordinary attention.",
        )


def _layer_of(path: Path) -> int:
    match = _LAYER.search(path.name)
    return int(match[1]) if match else -1
