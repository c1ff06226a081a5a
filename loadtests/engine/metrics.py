"""Writes the simulated engine's Prometheus page, with vLLM's names."""

import json
from collections.abc import Sequence

from loadtests.engine.core import Core


def page(cores: Sequence[Core], model: str, started: float, sleep_state: str) -> str:
    lines = [f"process_start_time_seconds {started}"]
    by_rank = [_samples(rank, core, model, sleep_state).items() for rank, core in enumerate(cores)]
    for samples in zip(*by_rank, strict=True):
        name = samples[0][0].partition("{")[0]
        lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}")
        lines += [f"vllm:{sample} {value}" for sample, value in samples]
    return "\n".join(lines) + "\n"


def _samples(rank: int, core: Core, model: str, sleep_state: str) -> dict[str, float]:
    batcher, card = core.batcher, core.batcher.card
    labels = f'engine="{rank}",model_name={json.dumps(model)}'
    values = {
        "num_requests_running": len(batcher.running),
        "num_requests_waiting": len(batcher.waiting),
        "kv_cache_usage_perc": batcher.kv_usage,
        "prompt_tokens_total": batcher.prompt_tokens,
        "prefix_cache_queries_total": batcher.prompt_tokens,
        "prefix_cache_hits_total": batcher.cached_tokens,
        "external_prefix_cache_hits_total": batcher.loaded_tokens,
        "generation_tokens_total": batcher.generated_tokens,
        "time_to_first_token_seconds_count": core.first_tokens,
        "time_to_first_token_seconds_sum": core.first_token_seconds,
    }
    blocks = card.kv_tokens // card.block_tokens
    cache = f'block_size="{card.block_tokens}",num_gpu_blocks="{blocks}"'
    return {
        **{f"{name}{{{labels}}}": float(value) for name, value in values.items()},
        f'request_success_total{{{labels},finished_reason="abort"}}': float(core.aborted_requests),
        f'engine_sleep_state{{{labels},sleep_state="{sleep_state}"}}': 1.0,
        f'cache_config_info{{{cache},engine="{rank}"}}': 1.0,
    }
