"""Parses vLLM's command line, and lists the flags that can't be used behind the gateway."""

import math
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
    "-ep": "--enable-expert-parallel",
    "-asc": "--api-server-count",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-q": "--quantization",
}

# vLLM accepts any unambiguous prefix of a flag. The gateway must recognise these flags however
# they are abbreviated, so each is listed with its shortest prefix.
_ABBREVIATED = {
    "--tensor-parallel-size": "--te",
    "--pipeline-parallel-size": "--pi",
    "--served-model-name": "--ser",
    "--api-key": "--api-k",
    "--hf-token": "--hf-t",
    "--gpu-memory-utilization": "--gpu-",
    "--max-model-len": "--max-m",
    "--allowed-media-domains": "--allowed-me",
    "--enable-expert-parallel": "--enable-ex",
    "--no-enable-expert-parallel": "--no-enable-ex",
    "--disable-expert-parallel": "--disable-ex",
}

_COLLISIONS = {
    r"uds": "kvgate gives each worker a private socket; clients use --host and --port",
    r"headless|grpc(-port)?": "kvgate talks to each worker's HTTP server",
    r"api-server-count": "stored responses and metrics need one API server per worker",
    r"data-parallel-.+": "kvgate places the replicas or ranks; --data-parallel-size sets how many",
    r"node-rank": "kvgate numbers the hosts; give --nnodes, and run `kvgate join` on the others",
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

# A worker gets secret flags as environment variables, so that `ps` does not show them.
SECRET_FLAGS = {"--hf-token": "HF_TOKEN", "--api-key": "VLLM_API_KEY"}

# With these values of --max-model-len, vLLM takes the longest context that fits.
AUTO_LENGTHS = ("auto", "-1")

# These flags change a model's answers without changing its name.
_CHANGES_ANSWERS = re.compile(
    r"--(revision|dtype|quantization|kv-cache-dtype|tokenizer|hf-overrides|lora-modules"
    r"|(override-)?generation-config|chat-template|default-chat-template-kwargs|reasoning-parser)"
    r"(\..*)?"
)

# A worker needs as many GPUs as the product of these flags' values.
_GPU_FACTORS = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--prefill-context-parallel-size",
    "--data-parallel-size",
)
_MULTIPLIERS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30}
# A flag's name starts with a letter, so "-1" is a value.
_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass
class Flag:
    """One flag and its values. Words that come before the first flag get an empty name."""

    name: str
    values: list[str] = field(default_factory=list)
    # The flag and its values, exactly as the user typed them.
    words: list[str] = field(default_factory=list)


def group(words: Iterable[str]) -> list[Flag]:
    """Split a command line into flags, and give each flag its full name."""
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
    """Return the reason why a flag can't be used behind the gateway, or None if it can."""
    reasons = (why for name, why in _COLLISIONS.items() if re.fullmatch(f"--({name})", flag.name))
    return next(reasons, None)


def refuse_collision(flag: Flag) -> None:
    if reason := collision(flag):
        raise SetupError(
            f"{flag.name} can't be used: {reason}.",
            f"Leave it out, or force it with --engine-arg={flag.name}.",
        )


def value_of(flags: Sequence[Flag], name: str) -> str | None:
    """Return a flag's value. If the flag is repeated, the last value wins, as in vLLM."""
    return next((f.values[0] for f in reversed(flags) if f.name == name and f.values), None)


def values_of(flags: Sequence[Flag], name: str) -> tuple[str, ...]:
    """Return the values of a flag that takes several."""
    return next((tuple(flag.values) for flag in reversed(flags) if flag.name == name), ())


def is_set(flags: Sequence[Flag], name: str) -> bool:
    """Return whether a flag or its opposite was given."""
    return switch(flags, name) is not None


def switch(flags: Sequence[Flag], name: str) -> bool | None:
    """Return whether a switch was last turned on or off, or None if it was not given."""
    spellings = (name, *opposites(name))
    return next((flag.name == name for flag in reversed(flags) if flag.name in spellings), None)


def opposites(name: str) -> list[str]:
    """List the flags that negate this one. vLLM 0.33 takes `--disable-x` for `--no-enable-x`."""
    spellings = [f"--no-{name[2:]}"]
    for prefix, opposite in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
        if name.startswith(prefix):
            spellings.append(opposite + name.removeprefix(prefix))
    return spellings


def has_expert_parallelism(flags: Sequence[Flag]) -> bool:
    return bool(switch(flags, "--enable-expert-parallel"))


def data_parallel_ranks(flags: Sequence[Flag]) -> int:
    return _size(flags, "--data-parallel-size")


def flags_that_change_answers(flags: Sequence[Flag]) -> list[str]:
    """Return the flags that change a model's answers, in a fixed spelling and order."""
    last = {flag.name: flag.values for flag in flags if _CHANGES_ANSWERS.fullmatch(flag.name)}
    return [word for name in sorted(last) for word in (name, *last[name])]


def gpus_per_worker(flags: Sequence[Flag]) -> int:
    return math.prod(_size(flags, name) for name in _GPU_FACTORS)


def _size(flags: Sequence[Flag], name: str) -> int:
    value = value_of(flags, name) or "1"
    if not value.isdecimal() or int(value) < 1:
        raise SetupError(f"{name} is {value!r}.", "Give a whole number, 1 or more.")
    return int(value)


def memory_share(flags: Sequence[Flag]) -> float | None:
    if (value := value_of(flags, "--gpu-memory-utilization")) is None:
        return None
    with suppress(ValueError):
        if 0 < float(value) <= 1:
            return float(value)
    raise SetupError(f"--gpu-memory-utilization is {value!r}.", "Give a share from 0 to 1.")


def token_count(name: str, value: str | None) -> int | None:
    if value is None:
        return None
    if (count := human_number(value)) is None:
        raise SetupError(f"{name} is {value!r}.", "Give a number of tokens, such as 16384 or 16k.")
    return count


def human_number(text: str) -> int | None:
    """Parse a number as vLLM does: 4k is 4,000, and 4K is 4,096. Return None for other text."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kKmMgG]?)", text)
    return int(float(match[1]) * _MULTIPLIERS[match[2]]) if match else None
