"""Plays a workload against an OpenAI endpoint, or anything else that can answer a call."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from engines.tasks import now
from engines.vllm.endpoint import IDLE_SECONDS, bearer
from loadtests.workloads import Call, Conversation

REQUEST_SECONDS = 1800
_BATCH_HEADERS = {"x-kvgate-batch": "1"}


@dataclass
class Result:
    """One request's outcome. Times are seconds since it was due, so client delays count too."""

    first_token: float = 0.0
    end: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    failure: str | None = None
    worker: str | None = None
    is_batch: bool = False

    @classmethod
    def of(cls, reply: object) -> "Result":
        """Read the token counts of a reply that was not streamed. The times stay 0."""
        result = cls()
        _record_event(reply, result, lambda: None)
        return result


# A function that sends one benchmark request, and records the reply's timings in the Result.
# It calls its third argument whenever a token arrives.
Sender = Callable[[Call, Result, Callable[[], None]], Awaitable[None]]


@dataclass(frozen=True)
class Run:
    results: list[Result]
    seconds: float
    # The time until the batch job's last row was answered, if the workload has a batch job.
    batch_seconds: float | None = None


async def replay(
    conversations: Iterable[Conversation],
    send: Sender,
    speed: float = 1.0,
    on_result: Callable[[], None] = lambda: None,
) -> Run:
    """Start each conversation on schedule. Its later turns wait for the previous reply.

    `speed` is the number of simulated seconds that pass in one real second.
    """
    results: list[Result] = []
    began, batch_seconds = now(), None

    async def play(call: Call, origin: float) -> None:
        nonlocal batch_seconds
        due, result = origin + call.delay / speed, Result(is_batch=call.is_batch)

        def first_token() -> None:
            result.first_token = result.first_token or (now() - due) * speed

        await asyncio.sleep(due - now())
        await send(call, result, first_token)
        result.end = (now() - due) * speed
        results.append(result)
        if call.is_batch:
            batch_seconds = (now() - began) * speed
        on_result()

    async def converse(conversation: Conversation) -> None:
        for turn, call in enumerate(conversation):
            await play(call, now() if turn else began)

    await asyncio.gather(*map(converse, conversations))
    return Run(results, (now() - began) * speed, batch_seconds)


class Client:
    def __init__(
        self, url: str, key: str | None, *, stream: bool = True, tls: ssl.SSLContext | bool = True
    ) -> None:
        self.model: str | None = None
        self._url = url.rstrip("/").removesuffix("/v1")
        self._stream = stream
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_SECONDS, ssl=tls),
            headers={"content-type": "application/json"} | bearer(key),
            timeout=aiohttp.ClientTimeout(total=REQUEST_SECONDS),
            read_bufsize=1 << 20,
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, call: Call, result: Result, first_token: Callable[[], None]) -> None:
        body = call.body() | {"model": call.model or self.model, "stream": self._stream}
        if self._stream:
            body["stream_options"] = {"include_usage": True}
        url = f"{self._url}/v1/chat/completions"
        data, headers = msgspec.json.encode(body), _BATCH_HEADERS if call.is_batch else None
        try:
            async with self._session.post(url, data=data, headers=headers) as reply:
                reply.raise_for_status()
                result.worker = reply.headers.get("x-kvgate-worker")
                if not self._stream:
                    _record_event(msgspec.json.decode(await reply.read()), result, first_token)
                    return
                result.failure = "the stream ended early"
                async for line in reply.content:
                    if line.startswith(b"data:") and line[5:].strip() == b"[DONE]":
                        result.failure = None if result.first_token else "no token came"
                    elif line.startswith(b"data:"):
                        _record_event(msgspec.json.decode(line[5:]), result, first_token)
        except (aiohttp.ClientError, TimeoutError, ValueError, msgspec.DecodeError) as error:
            result.failure = _describe(error)


def _record_event(event: Any, result: Result, first_token: Callable[[], None]) -> None:
    if not isinstance(event, dict) or "error" in event:
        raise ValueError("an error event")
    for choice in event.get("choices") or ():
        if choice.get("finish_reason") == "abort":
            raise ValueError("the engine aborted it")
        first_token()
    if usage := event.get("usage"):
        result.prompt_tokens = usage.get("prompt_tokens") or 0
        result.output_tokens = usage.get("completion_tokens") or 0
        result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientResponseError):
        return f"HTTP {error.status}"
    return str(error) if type(error) is ValueError else type(error).__name__
