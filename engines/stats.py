"""The few numbers that the gateway reads from an engine's Prometheus page."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

_SAMPLE = re.compile(
    r"^(?:vllm:)?(process_start_time_seconds|num_requests_running|num_requests_waiting"
    r"|kv_cache_usage_perc|prompt_tokens_total|generation_tokens_total|cache_config_info)"
    r"(\{.*\})? +(\S+)",
    re.MULTILINE,
)
_LABEL = re.compile(r'(\w+)="([^"]*)"')


@dataclass(frozen=True)
class Stats:
    """Each field is None, or zero, when the engine does not report it."""

    started: float | None = None
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    tokens_done: float | None = None
    kv_tokens: int | None = None

    @classmethod
    def parse(cls, page: str) -> "Stats":
        values: defaultdict[str, list[float]] = defaultdict(list)
        kv_tokens = 0
        for name, labels, text in _SAMPLE.findall(page):
            if name == "cache_config_info":
                kv_tokens += _capacity(dict(_LABEL.findall(labels)))
            elif (value := _number(text)) is not None:
                values[name].append(value)
        tokens = values["prompt_tokens_total"] + values["generation_tokens_total"]
        return cls(
            started=max(values["process_start_time_seconds"], default=None),
            running=int(sum(values["num_requests_running"])),
            waiting=int(sum(values["num_requests_waiting"])),
            kv_usage=max(values["kv_cache_usage_perc"], default=0.0),
            tokens_done=sum(tokens) if tokens else None,
            kv_tokens=kv_tokens or None,
        )


def _capacity(labels: dict[str, str]) -> int:
    def label(name: str) -> int:
        return int(_number(labels.get(name, "")) or 0)

    return label("kv_cache_size_tokens") or label("num_gpu_blocks") * label("block_size")


def _number(text: str) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if math.isfinite(value) and 0 <= value < 2**63 else None
