"""Publishes a simulated engine's KV events in vLLM's format, for routers that follow them.

A prompt's blocks are announced as soon as it is admitted, which is earlier than a real engine does,
and no event is lost. That is the best case for such a router.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import msgspec
import zmq

from loadtests.engine.batching import TOKEN_BYTES, Sequence
from loadtests.engine.prompts import token_ids
from loadtests.engine.server import Engine


@contextmanager
def publishing(engine: Engine) -> Iterator[str]:
    """Publish the changes to the engine's prefix cache on loopback, and yield the address."""
    if engine.options.card.token_bytes != TOKEN_BYTES:
        raise ValueError(f"KV events need an engine whose tokens are {TOKEN_BYTES} bytes long.")
    batcher = engine.core.batcher
    callbacks = batcher.on_stored, batcher.on_evicted
    with zmq.Context() as context, context.socket(zmq.PUB) as socket:
        socket.sndhwm, socket.linger = 100_000, 0
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        publisher = _Publisher(engine, socket)
        batcher.on_stored, batcher.on_evicted = publisher.note_stored, publisher.note_evicted
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            batcher.on_stored, batcher.on_evicted = callbacks
            publisher.send()


class _Publisher:
    """Sends the events of each engine step as one message."""

    def __init__(self, engine: Engine, socket: "zmq.Socket[bytes]") -> None:
        self._engine = engine
        self._socket = socket
        self._events: list[dict[str, Any]] = []
        self._message_numbers = count()

    def note_stored(self, sequence: Sequence, first_block: int, end_block: int) -> None:
        if first_block >= end_block:
            return
        block_tokens = self._engine.options.card.block_tokens
        block_bytes = block_tokens * TOKEN_BYTES
        text = self._engine.prompts[sequence][first_block * block_bytes : end_block * block_bytes]
        self._add(
            type="BlockStored",
            block_hashes=sequence.blocks[first_block:end_block],
            parent_block_hash=sequence.blocks[first_block - 1] if first_block else None,
            token_ids=token_ids(text),
            block_size=block_tokens,
            lora_id=None,
            lora_name=None,
        )

    def note_evicted(self, block_hash: int) -> None:
        if self._events and self._events[-1]["type"] == "BlockRemoved":
            self._events[-1]["block_hashes"].append(block_hash)
        else:
            self._add(type="BlockRemoved", block_hashes=[block_hash])

    def send(self) -> None:
        if not self._events:
            return
        topic, number, data_parallel_rank = b"", next(self._message_numbers), 0
        payload = msgspec.msgpack.encode([time.time(), self._events, data_parallel_rank])
        self._socket.send_multipart([topic, number.to_bytes(8, "big"), payload])
        self._events = []

    def _add(self, **event: Any) -> None:
        if not self._events:
            asyncio.get_running_loop().call_soon(self.send)
        self._events.append(event | {"medium": "GPU"})
