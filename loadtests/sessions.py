"""Replays recorded coding sessions, in the format of WEKA's kv-cache-tester.

A file is one session. It has no text, but names each block of each request's prompt, so the
replayed prompts share just what the recorded ones did.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Annotated

import msgspec

from engines.errors import SetupError
from gateway.config.files import read_text
from loadtests.workloads import Call, Conversation, Message, Shape

MAX_FILE_BYTES = 256 << 20
# People at --rate 1.
PEOPLE = 32
# A person who has gone to lunch would only make the crowd smaller.
MAX_PAUSE_SECONDS = 60
MAX_OUTPUT_TOKENS = 4000
# How long a reply will take is not known beforehand, so a run's length is planned at this speed.
_OUTPUT_TOKENS_PER_SECOND = 50
_SESSIONS_TRIED = 100
_REPLY = Message.of("assistant", "reply", 1)

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Request(msgspec.Struct):
    t: float = 0
    out: _Count = 0
    hash_ids: list[int] = []
    # The seconds from the end of the previous reply. Older recordings have only `t`.
    think_time: float | None = None
    # An entry that has requests of its own is a sub-agent, for which the session waits.
    requests: list["_Request"] = []


class _Session(msgspec.Struct):
    requests: list[_Request]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    tool_tokens: _Count = 0


def sessions(path: Path, shape: Shape) -> list[Conversation]:
    """Seat people at the sessions of a folder. Each begins in the middle of one."""
    if not (files := sorted(path.glob("*.json"))):
        raise SetupError(f"{path} holds no .json file.", "Name kv-cache-tester's `traces` folder.")
    people = max(1, round(PEOPLE * shape.rate))
    # They come within the first quarter of the run, since all at once would be no real crowd.
    return [_person(files, shape, n, shape.seconds / 4 * n / people) for n in range(people)]


def _person(files: list[Path], shape: Shape, number: int, seconds: float) -> Conversation:
    random = Random(f"{shape.seed} {number}")
    conversation: Conversation = []
    for count in range(_SESSIONS_TRIED):
        session = _read(random.choice(files))
        calls = list(_calls(session, session.requests, shape, (shape.seed, number, count)))
        if calls and not conversation:
            first, *rest = calls[random.randrange(len(calls)) :]
            calls, seconds = [replace(first, delay=seconds), *rest], 0
        for call in calls:
            if (seconds := seconds + call.delay) >= shape.seconds:
                return conversation
            conversation.append(call)
            seconds += call.max_tokens / _OUTPUT_TOKENS_PER_SECOND
    return conversation


def _calls(
    session: _Session, requests: list[_Request], shape: Shape, name: object
) -> Iterator[Call]:
    """Yield an agent's requests, until its prompt is too long."""
    size = session.block_size
    # Everybody's main agent has the same tools, which come first.
    tool_blocks = session.tool_tokens // size if requests is session.requests else 0
    history: list[Message] = []
    last_time = requests[0].t if requests else 0
    for request in requests:
        yield from _calls(session, request.requests, shape, name)
        if not request.hash_ids:
            continue
        output_tokens = min(max(1, request.out), MAX_OUTPUT_TOKENS)
        if len(request.hash_ids) * size + output_tokens > shape.max_prompt_tokens:
            return
        pieces = tuple(
            ((shape.seed, "tools", at) if at < tool_blocks else (name, block), size)
            for at, block in enumerate(request.hash_ids)
        )
        history = _continued(history, pieces)
        pause = request.t - last_time if request.think_time is None else request.think_time
        last_time = request.t
        turns = tuple(each for message in history for each in (message, _REPLY))[:-1]
        yield Call(min(max(0, pause), MAX_PAUSE_SECONDS), turns, output_tokens)


def _continued(history: list[Message], pieces: tuple[tuple[object, int], ...]) -> list[Message]:
    """Keep the messages with which this prompt still begins, and make the rest a new one."""
    kept, start = [], 0
    for message in history:
        if pieces[start : start + len(message.pieces)] != message.pieces:
            break
        kept.append(message)
        start += len(message.pieces)
    return [*kept, Message("user", pieces[start:])] if start < len(pieces) else kept


def _read(path: Path) -> _Session:
    try:
        return msgspec.json.decode(read_text(path, MAX_FILE_BYTES), type=_Session)
    except (msgspec.DecodeError, RecursionError) as error:
        hint = "A session is an object with block_size, and requests that have t, out and hash_ids."
        raise SetupError(f"{path}: {error}.", hint) from None
