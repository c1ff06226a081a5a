"""Finds a workload by its name, or reads it from a trace."""

import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from engines.errors import SetupError
from gateway.config.files import all_lines, numbered
from loadtests.sessions import sessions
from loadtests.workloads import WORKLOADS, Call, Conversation, Message, Shape

TRACE_BLOCK_TOKENS = 512
MAX_TRACE_LINE_BYTES = 1 << 20
MAX_TRACE_TOKENS = 1 << 22


def named(name: str, shape: Shape) -> list[Conversation]:
    if name in WORKLOADS:
        conversations = WORKLOADS[name](shape)
    elif (path := Path(name)).exists():
        conversations = (sessions if path.is_dir() else trace)(path, shape)
    else:
        raise SetupError(
            f"{name} is neither a workload nor a file.", f"Name a trace, or {', '.join(WORKLOADS)}."
        )
    if not any(conversations):
        raise SetupError(
            f"{name} has no request with these settings.",
            "Raise --seconds, --rate or --max-prompt-tokens, or lower --skip.",
        )
    return conversations


def trace(path: Path, shape: Shape) -> list[Conversation]:
    """Read a Mooncake trace. Each JSON line is a request with `timestamp` in ms, `input_length`,
    `output_length`, and `hash_ids` that name its blocks of 512 tokens."""
    conversations: list[Conversation] = []
    origin = None
    for stamp, prompt, answer, blocks in islice(_rows(path), shape.skip, None):
        origin = stamp if origin is None else origin
        if (at := (stamp - origin) / 1000 / shape.rate) >= shape.seconds:
            break
        prompt = min(prompt, shape.max_prompt_tokens)
        starts = range(0, prompt, TRACE_BLOCK_TOKENS)
        # A block that the trace does not name gets text that no other request has.
        names = [*blocks, *((len(conversations), start) for start in starts[len(blocks) :])]
        pieces = tuple(
            ((shape.seed, name), min(TRACE_BLOCK_TOKENS, prompt - start))
            for name, start in zip(names, starts, strict=False)
        )
        conversations.append([Call(max(0, at), (Message("user", pieces),), max(1, answer))])
    return conversations


def _rows(path: Path) -> Iterator[tuple[float, int, int, list[int]]]:
    for number, line in numbered(all_lines(path, MAX_TRACE_LINE_BYTES)):
        try:
            row = json.loads(line)
            stamp, lengths = float(row["timestamp"]), (row["input_length"], row["output_length"])
            prompt, answer = map(int, lengths)
            if not (math.isfinite(stamp) and 0 < prompt <= MAX_TRACE_TOKENS):
                raise ValueError("a number is out of range")
            yield stamp, prompt, answer, list(map(int, row["hash_ids"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise SetupError(
                f"{path}, line {number}: {type(error).__name__}: {error}.",
                "Each line is an object of timestamp, input_length, output_length and hash_ids. "
                "For recorded sessions, name their folder.",
            ) from None
