"""How vLLM is put to sleep and woken without harm to a request or an answer."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

from engines.tasks import now
from engines.vllm.client import EngineClient, EngineFault, Unanswered
from engines.vllm.logprobs import FIRST_TOKEN, TOLERANCE, Logprobs, deviation, of_first_token

POLL_SECONDS = 1.0
_GUESSED_WAKE_SECONDS = {1: 1.0, 2: 5.0}
_CANARY = "One, two, three,"  # under a block, so never answered from the prefix cache


@dataclass(frozen=True)
class SleepPolicy:
    allowed: bool = True  # false for a launched worker that lacks the flags
    level: int = 1
    idle_seconds: float | None = None
    min_awake: int = 0
    min_sleep_seconds: float = 0.0


class Sleeper:
    def __init__(self, client: EngineClient) -> None:
        self.has_routes = False
        self.level: int | None = None  # of the sleep that it is in; None if that is unknown
        self.sleep_seconds = 0.0
        self.wakes = 0
        self._client = client
        self._wake_seconds = dict(_GUESSED_WAKE_SECONDS)
        self._last_level = 1
        self._canary: tuple[str, Logprobs] | None = None

    @property
    def wake_seconds(self) -> float:
        """As last measured, at the level of its present or last sleep."""
        return self._wake_seconds[self.level or self._last_level]

    async def is_asleep(self) -> bool | None:
        """None if it is too busy to say."""
        with suppress(Unanswered):
            asleep = await self._client.is_sleeping(POLL_SECONDS)
            self.has_routes = asleep is not None
            return bool(asleep)
        return None

    async def until_found(self, *, asleep: bool) -> None:
        """Returns when somebody else has put it to sleep, or has woken it."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            while (found := await self.is_asleep()) is False and not self.has_routes:
                await asyncio.sleep(30 * POLL_SECONDS)  # it may be restarted with them
            if found is asleep:
                return

    async def sleep(self, level: int, model: str) -> None:
        began, self.level = now(), level
        self._canary = None
        if level == 2 and (logprobs := await self._canary_logprobs(model)):
            self._canary = model, logprobs
        # By default vLLM would abort other clients' requests, and empty LMCache's RAM.
        await self._order(f"/sleep?level={level}&mode=wait&reset_connector=false")
        self.sleep_seconds = now() - began

    async def wake(self) -> None:
        began = now()
        self.level = self.level or (await self._client.stats()).sleep_level
        if self.level == 1:
            await self._order("/wake_up")
        else:
            await self._order("/wake_up?tags=weights")
            if await self._client.is_sleeping():  # or else it was only paused
                await self._reload_weights()
                await self._order("/wake_up?tags=kv_cache")
        if await self._client.is_sleeping():
            raise EngineFault("it is still asleep")
        await self.check_canary()
        self._last_level = self.level or 2
        self._wake_seconds[self._last_level] = now() - began
        self.level, self.wakes = None, self.wakes + 1

    async def after_foreign_wake(self) -> None:
        """A plain /wake_up from level 2 leaves garbage for weights, and then in the cache."""
        if self.level == 2:
            await self._reload_weights()
            await self._order("/reset_prefix_cache?reset_running_requests=true")
            await self.check_canary()
        self.level = None

    async def _reload_weights(self) -> None:
        await self._order("/collective_rpc", {"method": "reload_weights"})

    async def check_canary(self) -> None:
        """Reloading misses some weights, such as a draft model's or those quantized at load."""
        if self._canary:
            model, expected = self._canary
            if (gap := deviation(expected, await self._canary_logprobs(model))) > TOLERANCE:
                raise EngineFault(f"its logprobs are off by {gap:.2f} since a sleep at level 2")
        self._canary = None

    def forget(self) -> None:
        """It is another process now."""
        self.level = self._canary = None

    async def _canary_logprobs(self, model: str) -> Logprobs:
        body = {"model": model, "prompt": _CANARY, **FIRST_TOKEN}
        _, reply = await self._client.call("POST", "/v1/completions", body, seconds=None)
        with suppress(ValueError, LookupError, TypeError):
            return of_first_token(json.loads(reply))
        return {}  # a model that generates nothing

    async def _order(self, path: str, body: object = None) -> None:
        status, _ = await self._client.call("POST", path, body, seconds=None)
        if status != 200:
            raise EngineFault(f"it answers {path.partition('?')[0]} with {status}")
