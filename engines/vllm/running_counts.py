"""Knows for which engines it is dear to put the token counts so far in each chunk of a chat.

For those counts, vLLM asks its reasoning parser at every step how much of the output is reasoning.
Most parsers keep a count. These go through the whole output in Python, so a few long answers would
take all the time of the engine's API server.
"""

from functools import lru_cache

from engines.vllm import flags

_RECOUNTING_PARSERS = frozenset(
    """
    deepseek_r1 deepseek_v3 cohere_command3 cohere_command4 ernie45 holo2 hy_v3 k2_horizon kimi_k3
    minimax_m3 muse muse_glimmer musespark1x poolside_v1 step5
    """.split()  # noqa: SIM905 - a list would take a line for each name
)


@lru_cache(maxsize=256)
def are_dear(command: tuple[str, ...]) -> bool:
    return flags.value_of(flags.group(command), "--reasoning-parser") in _RECOUNTING_PARSERS
