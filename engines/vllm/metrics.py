"""Reads the few numbers that the gateway needs from an engine's Prometheus page.

Every worker's page is read each second on the event loop. A general parser would decode all of
its hundreds of series, so one regular expression picks out only those that are needed.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

_SAMPLE = re.compile(
    r"^(?:vllm:)?(process_start_time_seconds|num_requests_running|num_requests_waiting"
    r"|kv_cache_usage_perc|prompt_tokens_total|generation_tokens_total|cache_config_info"
    r"|engine_sleep_state|prompt_tokens_by_source_total"
    r"|(?:external_)?prefix_cache_(?:hits|queries)_total|time_to_first_token_seconds_(?:sum|count))"
    r"(\{.*\})? +(\S+)",
    re.MULTILINE,
)
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_SLEEP_LEVELS: dict[str | None, int] = {"weights_offloaded": 1, "discard_all": 2}


@dataclass(frozen=True)
class EngineMetrics:
    """One reading of an engine's metrics. A field is None or zero if the engine lacks it."""

    # When the engine's process started. A new value shows that it was restarted.
    started: float | None = None
    # The number of engines behind this address. There are several under data parallelism, or if the
    # address is that of another gateway.
    engines: int = 0
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    # This counts prompt and generated tokens together, and so shows whether the engine computes.
    tokens_done: float | None = None
    generated_tokens: float | None = None
    prompt_tokens: float = 0
    gpu_hits: float = 0
    # The tokens that a KV connector such as LMCache has supplied, and those that it was asked for.
    external_hits: float | None = None
    external_queries: float | None = None
    has_prefix_cache: bool = True
    kv_tokens: int | None = None
    block_tokens: int | None = None
    # These two are the count and the sum of vLLM's histogram of time to first token.
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    # vLLM reports a sleep level only once it has finished falling asleep.
    sleep_level: int | None = None

    def continues(self, before: "EngineMetrics") -> bool:
        """Return whether both readings are of one process, so that their counters can be compared.

        They are not after a restart, or when a load balancer has shown another of its engines.
        """
        return self.started == before.started

    @classmethod
    def parse(cls, page: str) -> "EngineMetrics":
        values: defaultdict[str, list[float]] = defaultdict(list)
        caches: list[dict[str, str]] = []
        sleep_level = None
        for name, labels, text in _SAMPLE.findall(page):
            if name == "cache_config_info":
                caches.append(dict(_LABEL.findall(labels)))
            elif (value := _number(text)) is not None:
                values[name].append(value)
                if name == "engine_sleep_state" and value:
                    sleep_level = _SLEEP_LEVELS.get(dict(_LABEL.findall(labels)).get("sleep_state"))
                if name == "prompt_tokens_by_source_total":
                    values[f"from {dict(_LABEL.findall(labels)).get('source')}"].append(value)

        def total(*names: str) -> float | None:
            samples = [value for name in names for value in values[name]]
            return sum(samples) if samples else None

        prompt_tokens = values["prefix_cache_queries_total"] or values["prompt_tokens_total"]
        gpu_hits = values["prefix_cache_hits_total"]
        external_hits = total("external_prefix_cache_hits_total")
        # vLLM counts prefix cache queries at each attempt to schedule a request, so under load they
        # far exceed the prompt tokens. Newer versions also count each token once, by its source.
        if by_source := values["prompt_tokens_by_source_total"]:
            prompt_tokens, gpu_hits = by_source, values["from local_cache_hit"]
            if external_hits is not None:
                external_hits = sum(values["from external_kv_transfer"])
        return cls(
            started=max(values["process_start_time_seconds"], default=None),
            engines=len(values["num_requests_running"]),
            prompt_tokens=sum(prompt_tokens),
            gpu_hits=sum(gpu_hits),
            running=int(sum(values["num_requests_running"])),
            waiting=int(sum(values["num_requests_waiting"])),
            kv_usage=max(values["kv_cache_usage_perc"], default=0.0),
            tokens_done=total("prompt_tokens_total", "generation_tokens_total"),
            generated_tokens=total("generation_tokens_total"),
            external_hits=external_hits,
            external_queries=total("external_prefix_cache_queries_total"),
            has_prefix_cache={cache.get("enable_prefix_caching") for cache in caches} != {"False"},
            kv_tokens=sum(map(_capacity_tokens, caches)) or None,
            block_tokens=max((_label(cache, "block_size") for cache in caches), default=0) or None,
            first_tokens=int(sum(values["time_to_first_token_seconds_count"])),
            first_token_seconds=sum(values["time_to_first_token_seconds_sum"]),
            sleep_level=sleep_level,
        )


def _capacity_tokens(cache: dict[str, str]) -> int:
    blocks = _label(cache, "num_gpu_blocks") * _label(cache, "block_size")
    return _label(cache, "kv_cache_size_tokens") or blocks


def _label(labels: dict[str, str], name: str) -> int:
    return int(_number(labels.get(name, "")) or 0)


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value < 2**63 else None
