"""Measures a router's own CPU time, latency and memory, with engines that answer instantly."""

import argparse
import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from rich.console import Console
from rich.table import Table

from loadtests import routers
from loadtests.engine.instant import instant_engines
from loadtests.report import Spread
from loadtests.workloads import text

# Each router is measured this many times. Its best result counts, since noise only slows it down.
ROUNDS = 3
_SINK_MODEL = "sink"
_PIECE_BYTES = 256 << 10


def _body(*turns: str, **fields: object) -> bytes:
    roles = itertools.cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": turn} for turn in turns]
    return msgspec.json.encode({"model": routers.MODEL, "messages": messages, **fields})


def _agent_body(session: int, question: int) -> bytes:
    """Make 400 kB as a coding agent sends it: 20 tools, and 100 calls of them with their output."""

    def source(*seed: object, lines: int) -> str:
        words = text((session, *seed), 10 * lines)
        return "".join(f'    log("{words[n * 40 : n * 40 + 40]}")\n' for n in range(lines))

    argument = {"type": "string", "description": text("argument", 25)}
    schema = {"type": "object", "properties": dict.fromkeys("abcd", argument), "required": ["a"]}
    functions = (
        {"name": f"tool{n}", "description": text(n, 200), "parameters": schema} for n in range(20)
    )
    tools = [{"type": "function", "function": function} for function in functions]
    messages: list[dict[str, object]] = [{"role": "system", "content": source(lines=250)}]
    for turn in range(100):
        function = {"name": "tool0", "arguments": f'{{"a": "file{turn}.py"}}'}
        call = {"id": f"call{turn}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": text((session, turn), 50), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": source(turn, lines=56)},
        ]
    messages.append({"role": "user", "content": f"And {question}?"})
    return msgspec.json.encode({"model": routers.MODEL, "messages": messages, "tools": tools})


class _Bench:
    def __init__(self, router: routers.RunningRouter, session: aiohttp.ClientSession) -> None:
        self.router = router
        self._session = session

    async def post(self, body: bytes | AsyncIterator[bytes], **headers: str) -> list[float]:
        """Send a request, and return the seconds until each chunk of the reply arrived."""
        url, began = f"{self.router.url}/v1/chat/completions", time.perf_counter()
        async with self._session.post(url, data=body, headers=headers) as reply:
            reply.raise_for_status()
            return [time.perf_counter() - began async for _ in reply.content.iter_any()]

    async def cpu_microseconds(self, bodies: Iterable[bytes], count: int, lanes: int = 16) -> float:
        remaining, before = iter(bodies), self.router.cpu_seconds

        async def lane() -> None:
            for body in remaining:
                await self.post(body)

        await asyncio.gather(*(lane() for _ in range(lanes)))
        return (self.router.cpu_seconds - before) / count * 1e6

    async def first_byte_p99(self, streams: int) -> float:
        bodies = [_body(f"Burst {n}", stream=True, max_tokens=20) for n in range(streams)]
        return Spread.of([times[0] for times in await asyncio.gather(*map(self.post, bodies))]).p99

    async def stall(self, body: bytes) -> float:
        """Return the longest pause in a stream, in seconds, while the router handles `body`."""

        async def pieces() -> AsyncIterator[bytes]:
            # Copying the whole body at once would hold up this process's own reading of the stream.
            for start in range(0, len(body), _PIECE_BYTES):
                yield body[start : start + _PIECE_BYTES]
                await asyncio.sleep(0)

        stream = asyncio.create_task(self.post(_body("Watch", stream=True, max_tokens=250)))
        await asyncio.sleep(0.2)
        await self.post(pieces(), **{"content-length": str(len(body))})
        return max(later - earlier for earlier, later in itertools.pairwise(await stream))


@asynccontextmanager
async def _sink() -> AsyncIterator[str]:
    """Serve an engine that discards each body as it arrives, and yield its URL.

    A simulated engine copies and searches a whole body. It shares this process's event loop with
    the stream that is timed, so it would stall that stream for much longer than the router does.
    """

    async def discard(request: web.BaseRequest) -> web.Response:
        async for _ in request.content.iter_any():
            pass
        return web.json_response({"data": [{"id": _SINK_MODEL}]})

    async with RawTestServer(discard) as server:
        yield f"http://{server.host}:{server.port}"


@asynccontextmanager
async def _bench(name: str, *more_urls: str) -> AsyncIterator[_Bench]:
    headers = {"authorization": f"Bearer {routers.KEY}", "content-type": "application/json"}
    async with (
        routers.listening(instant_engines(2)) as urls,
        routers.started(routers.command(name, [*urls, *more_urls])) as router,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session,
    ):
        yield _Bench(router, session)


async def _costs(name: str) -> dict[str, float]:
    small = [_body(f"What is {number} squared?") for number in range(4000)]
    histories = [[text((chat, turn), 1000) for turn in range(16)] for chat in range(50)]
    large = [_body(*histories[number % 50], f"And {number}?") for number in range(1500)]
    agents = [_agent_body(number % 10, number) for number in range(50)] * 8
    streams = [_body(f"Stream {number}", stream=True, max_tokens=200) for number in range(100)]
    async with _bench(name) as bench:
        await bench.cpu_microseconds(small[:300] + agents[:16], 1)
        return {
            "CPU per small request, µs": await bench.cpu_microseconds(small, len(small)),
            "CPU per 64 kB request, µs": await bench.cpu_microseconds(large, len(large)),
            "CPU per 400 kB request, µs": await bench.cpu_microseconds(agents, len(agents)),
            "CPU per streamed event, µs": await bench.cpu_microseconds(streams, 100 * 200, 100),
            "1,000 streams at once: first byte p99, ms": 1000 * await bench.first_byte_p99(1000),
        }


async def _limits(prompts: int) -> None:
    async with _sink() as sink, _bench("kvgate", sink) as bench:
        filler = text("filler", 2000)
        bodies = (_body(f"{number}{filler}") for number in itertools.count())
        for done, count in itertools.pairwise((0, prompts // 10, prompts // 2, prompts)):
            await bench.cpu_microseconds(itertools.islice(bodies, count - done), 1)
            print(
                f"After {count:,} distinct 8 kB prompts: {bench.router.memory_bytes / 1e6:.0f} MB"
            )
        shapes = {
            "text": _body("x" * 60_000_000, model=_SINK_MODEL),
            "numbers": _body("x", ids=[12345] * 10_000_000, model=_SINK_MODEL),
        }
        for shape, body in shapes.items():
            print(f"60 MB of {shape} stalls a stream for {await bench.stall(body) * 1000:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routers", nargs="*", default=["kvgate", "smg"])
    parser.add_argument("--prompts", type=int, default=200_000, help="for the test of memory")
    args = parser.parse_args()
    rounds = [[uvloop.run(_costs(name)) for name in args.routers] for _ in range(ROUNDS)]
    table = Table("", *args.routers, box=None)
    for figure in rounds[0][0]:
        best = (min(each[figure] for each in router) for router in zip(*rounds, strict=True))
        table.add_row(figure, *(f"{value:.0f}" for value in best))
    Console().print(table)
    uvloop.run(_limits(args.prompts))


if __name__ == "__main__":
    main()
