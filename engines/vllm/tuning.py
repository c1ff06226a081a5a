"""Chooses vLLM flags that cut latency under many requests, without changing any answer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from engines.models.hf_config import CONFIG_ERRORS
from engines.vllm import flags as vllm_flags
from engines.vllm.config_file import with_config_file

# The choices for --long-prefill-token-threshold. A smaller model gets a larger one, so that each
# step computes for long enough to hide the cost of launching its kernels.
SLICE_TOKENS = (1024, 2048, 4096)
MIN_SLICE_TOKENS_TIMES_PARAMETERS = 6e12
_OWN_CHOICES = (
    "--long-prefill-token-threshold",
    "--no-long-prefill-token-threshold",
    "--no-enable-chunked-prefill",
    "--disable-chunked-mm-input",
)


def prefill_slices(command: Sequence[str], config: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the flags that limit how much of each step's batch one long prefill may take.

    By default it takes the whole batch for seconds. Meanwhile other replies get two tokens a
    second, and a request whose KV is in a tier can't even start to load it.
    """
    flags = with_config_file(vllm_flags.group(command))
    if any(flag.name.startswith(_OWN_CHOICES) for flag in flags):
        return ()
    with suppress(*CONFIG_ERRORS):
        # This estimates the parameters that are active for one token, even in a mixture of experts.
        parameters = 12 * config["num_hidden_layers"] * config["hidden_size"] ** 2
        given = vllm_flags.value_of(flags, "--max-model-len") or ""
        context_tokens = vllm_flags.human_number(given) or config["max_position_embeddings"]
        for tokens in SLICE_TOKENS:
            if tokens * parameters >= MIN_SLICE_TOKENS_TIMES_PARAMETERS and tokens < context_tokens:
                flag = "--long-prefill-token-threshold"
                # The second flag makes the slices larger while there are few requests.
                return flag, str(tokens), f"{flag}-adaptive"
    return ()
