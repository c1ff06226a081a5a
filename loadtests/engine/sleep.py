"""Simulates vLLM's sleep routes, including four of their traps.

A plain /sleep cuts requests short. A request to a sleeping engine hangs. A plain wake from level 2
serves garbage. After one wake has run out of memory, every later wake fails.
"""

import asyncio
from collections.abc import Callable

from aiohttp import web

from loadtests.engine.core import Core


class Sleep:
    def __init__(self, core: Core, wake_seconds: float) -> None:
        self.level: int | None = None
        self.has_weights = True
        self.reloads_rightly = True
        self.has_memory: Callable[[], bool] = lambda: True
        self.calls: list[str] = []
        self._core = core
        self._wake_seconds = wake_seconds
        self._asleep: set[str] = set()
        self._wedged = False

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_post("/sleep", self._sleep)
        router.add_post("/wake_up", self._wake_up)
        router.add_post("/collective_rpc", self._reload)
        router.add_get("/is_sleeping", self._is_sleeping)

    @property
    def is_sleeping(self) -> bool:
        return self._core.batcher.paused

    @property
    def gauge(self) -> str:
        return {None: "awake", 1: "weights_offloaded", 2: "discard_all"}[self.level]

    async def _sleep(self, request: web.Request) -> web.Response:
        core, level = self._core, int(request.query.get("level", 1))
        self.calls.append(f"sleep {level}")
        core.batcher.paused = True
        if (mode := request.query.get("mode", "abort")) == "abort":
            core.abort_all()
        elif mode == "keep":
            core.thawed.clear()
        while mode == "wait" and core.batcher.running:
            await asyncio.sleep(0.005)
        core.batcher.reset_cache()
        self.level, self._asleep = level, {"weights", "kv_cache"}
        if level == 2:
            self.has_weights = False
        return web.Response()

    async def _wake_up(self, request: web.Request) -> web.Response:
        tags = request.query.getall("tags", [])
        self.calls.append(" ".join(["wake", *tags]))
        await asyncio.sleep(self._wake_seconds)
        if not self.has_memory():
            self._wedged = True
        if self._wedged:
            raise web.HTTPInternalServerError(text="CUDA out of memory")
        self._asleep -= set(tags or self._asleep)
        if not self._asleep:
            self.level = None
            self._core.resume()
        return web.Response()

    async def _reload(self, request: web.Request) -> web.Response:
        self.calls.append(method := (await request.json())["method"])
        if method == "reload_weights" and "weights" not in self._asleep:
            self.has_weights = self.reloads_rightly
        return web.json_response({"results": [None]})

    async def _is_sleeping(self, _request: web.Request) -> web.Response:
        if not self.is_sleeping:
            # vLLM's /is_sleeping asks the engine core, so it hangs while the core is frozen.
            await self._core.thawed.wait()
        return web.json_response({"is_sleeping": self.is_sleeping})
