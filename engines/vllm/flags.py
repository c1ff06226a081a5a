"""vLLM's command line: how it is spelt, and which flags collide with the gateway."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from engines.errors import SetupError

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-asc": "--api-server-count",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
}

# argparse takes any unambiguous prefix. These are the flags whose abbreviations must not slip
# past the gateway, each with its shortest one.
_ABBREVIATED = {
    "--tensor-parallel-size": "--te",
    "--pipeline-parallel-size": "--pi",
    "--served-model-name": "--ser",
    "--api-key": "--api-k",
    "--hf-token": "--hf-t",
    "--gpu-memory-utilization": "--gpu-",
    "--max-model-len": "--max-m",
}

_COLLISIONS = {
    r"uds": "kvgate gives each worker a private socket; clients use --host and --port",
    r"headless|grpc(-port)?": "kvgate talks to each worker's HTTP server",
    r"api-server-count": "stored responses and metrics need one API server per worker",
    r"data-parallel-.+": "kvgate runs the replicas itself; --data-parallel-size sets how many",
    r"nnodes|node-rank": "a worker lives on one host; attach others with --static-backends",
    r"gpu?": "vLLM would read it as --gpu-memory-utilization; choose GPUs with --gpus",
    r"device-ids": "kvgate places the workers; choose GPUs with --gpus or CUDA_VISIBLE_DEVICES",
    r"ssl-(ca-certs|cert-reqs|ciphers)|enable-ssl-refresh": (
        "TLS ends at kvgate, which takes --ssl-keyfile and --ssl-certfile only"
    ),
    r"root-path": "clients reach kvgate, not the engine; strip the prefix in your reverse proxy",
    r"allow-credentials|allowed-(origins|methods|headers)": (
        "browsers reach kvgate, not the engine, so give --cors-origins instead"
    ),
}

# A worker is given these through its environment, where `ps` does not show them.
SECRET_FLAGS = {"--hf-token": "HF_TOKEN", "--api-key": "VLLM_API_KEY"}

# Under another value of one of these, a model of the same name gives other answers.
_SHAPING = re.compile(
    r"--(revision|dtype|quantization|kv-cache-dtype|tokenizer|hf-overrides|lora-modules"
    r"|(override-)?generation-config|chat-template|default-chat-template-kwargs|reasoning-parser)"
    r"(\..*)?"
)

_GPU_FACTORS = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--prefill-context-parallel-size",
    "--data-parallel-size",
)
_FLAG = re.compile(r"--?[A-Za-z]")  # "-1" is a value


@dataclass
class Flag:
    """One option with the values after it. Words ahead of any option have the name ""."""

    name: str
    values: list[str] = field(default_factory=list)
    words: list[str] = field(default_factory=list)  # exactly as typed


def group(words: Iterable[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if _FLAG.match(word):
            name, equals, value = word.partition("=")
            flags.append(Flag(_canonical(name), [value] if equals else [], [word]))
            continue
        if not flags:
            flags.append(Flag(""))
        flags[-1].values.append(word)
        flags[-1].words.append(word)
    return flags


def _canonical(name: str) -> str:
    name = _SHORT.get(name, name.replace("_", "-"))
    for full, shortest in _ABBREVIATED.items():
        if name.startswith(shortest) and full.startswith(name):
            return full
    return name


def collision(flag: Flag) -> str | None:
    reasons = (why for name, why in _COLLISIONS.items() if re.fullmatch(f"--({name})", flag.name))
    return next(reasons, None)


def refuse_collision(flag: Flag) -> None:
    if reason := collision(flag):
        raise SetupError(
            f"{flag.name} can't be used: {reason}.",
            f"Leave it out, or force it with --engine-arg={flag.name}.",
        )


def value_of(flags: Sequence[Flag], name: str) -> str | None:
    """The value that vLLM would use: the last one given."""
    return next((f.values[0] for f in reversed(flags) if f.name == name and f.values), None)


def is_set(flags: Sequence[Flag], name: str) -> bool:
    """Whether the user chose, either way: `--no-x` counts as setting `--x`."""
    return any(flag.name in (name, f"--no-{name[2:]}") for flag in flags)


def shaping_answers(flags: Sequence[Flag]) -> list[str]:
    """Those flags' words, however they were spelt or ordered."""
    last = {flag.name: flag.values for flag in flags if _SHAPING.fullmatch(flag.name)}
    return [word for name in sorted(last) for word in (name, *last[name])]


def gpus_per_worker(flags: Sequence[Flag]) -> int:
    count = 1
    for name in _GPU_FACTORS:
        value = value_of(flags, name) or "1"
        if not value.isdecimal() or int(value) < 1:
            raise SetupError(f"{name} is {value!r}.", "Give a whole number, 1 or more.")
        count *= int(value)
    return count


def memory_share(flags: Sequence[Flag]) -> float | None:
    if (value := value_of(flags, "--gpu-memory-utilization")) is None:
        return None
    with suppress(ValueError):
        if 0 < float(value) <= 1:
            return float(value)
    raise SetupError(f"--gpu-memory-utilization is {value!r}.", "Give a share from 0 to 1.")


def token_count(name: str, value: str | None) -> int | None:
    """As vLLM reads a length: 4k is 4,000, and 4K is 4,096. One that adapts itself counts as 1."""
    if value in (None, "auto", "-1"):
        return 1 if value else None
    if not (match := re.fullmatch(r"(\d{1,10}(?:\.\d+)?)([kKmM]?)", str(value))):
        raise SetupError(f"{name} is {value!r}.", "Give a number of tokens, such as 16384 or 16k.")
    return int(float(match[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])
