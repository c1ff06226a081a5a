"""Puts vLLM to sleep and wakes it, without cutting a request short or corrupting answers."""

import asyncio
import json
import logging
from contextlib import suppress
from typing import Any

from engines.tasks import now
from engines.vllm.canary import Canary
from engines.vllm.client import BAD_JSON, EngineClient, EngineFault, Unanswered
from engines.vllm.parking import ASK_DRIVER_SECONDS

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
_GUESSED_WAKE_SECONDS = {1: 1.0, 2: 5.0}
_GUESSED_RESTORE_SECONDS = 1.0
# An engine that lacks the sleep routes is asked again now and then, as a restart may add them.
_NO_ROUTES_POLL_SECONDS = 30.0


class Sleeper:
    """Makes one engine's sleep and wake calls, and remembers how long they took.

    With kvgate's plugin, an engine can also be parked, and can allocate (pin) or free (drop) the
    RAM in which level 1 keeps its weights. Whichever of these fails once is not tried again.
    """

    def __init__(self, client: EngineClient) -> None:
        self.has_routes = False
        # The level at which the engine is asleep. None if it is awake, or the level is unknown.
        self.level: int | None = None
        self.is_parked = False
        self.why_not_park: str | None = "it is attached"
        # Whether kvgate's plugin can allocate and free the pinned RAM for the weights, and whether
        # vLLM is known to reload all of this model's weights after level 2.
        self.can_pin = self.reloads_whole = False
        # Whether some, or all, of the pinned RAM for the weights is allocated. The process keeps it
        # after a wake. A sleep at level 1 is slow until it has all.
        self.has_pinned_weights = self.is_fully_pinned = False
        self.sleep_seconds = 0.0
        self.wakes = 0
        # How long the last wake from each sleep level took, and the last return from being parked.
        self.seconds_by_level: dict[int, float] = {}
        self.restore_seconds: float | None = None
        self._client = client
        self._last_level = 1
        # A launched engine's answer to the canary prompt, right after it started.
        self._first_answer: Canary | None = None
        # The answer that the engine must give again after its next wake, if that is to be checked.
        self._canary: Canary | None = None
        self._has_asked_driver = self._has_failed_reload = False

    @property
    def can_reload(self) -> bool:
        """Whether kvgate may choose level 2 for the engine, although its settings say level 1."""
        return self.reloads_whole and bool(self._first_answer) and not self._has_failed_reload

    @property
    def wake_seconds(self) -> float:
        """Estimate the next wake's duration, from the last one of its kind."""
        seconds = (_GUESSED_WAKE_SECONDS | self.seconds_by_level)[self.level or self._last_level]
        return seconds + self.is_parked * (self.restore_seconds or _GUESSED_RESTORE_SECONDS)

    async def is_asleep(self) -> bool | None:
        """Return whether the engine is asleep, or None if it is too busy to answer."""
        with suppress(Unanswered):
            asleep = await self._client.is_sleeping(POLL_SECONDS)
            self.has_routes = asleep is not None
            return bool(asleep)
        return None

    async def until_found(self, *, asleep: bool) -> None:
        """Wait until somebody else has put the engine to sleep, or has woken it."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if self.is_parked:
                continue  # /is_sleeping needs the engine core, which may be blocked in CUDA.
            while (found := await self.is_asleep()) is False and not self.has_routes:
                await asyncio.sleep(_NO_ROUTES_POLL_SECONDS)
            if found is asleep:
                return

    async def note_first_answer(self, model: str) -> None:
        """Record a new process's canary answer, against which later wakes are checked."""
        if self.reloads_whole or not self.why_not_park:
            self._first_answer = await Canary.ask(self._client, model)
        if not (self._first_answer or self.why_not_park):
            self.why_not_park = "its answers can't be checked after a wake"

    async def ask_driver(self) -> None:
        if not (self.why_not_park or self._has_asked_driver):
            outcome = {"failed": "the NVIDIA driver does not answer"}
            with suppress(Unanswered):
                outcome = await self._ask_plugin("/kvgate/can_park", ASK_DRIVER_SECONDS)
            self.why_not_park, self._has_asked_driver = next(iter(outcome.values()), None), True

    async def pin_more(self) -> None:
        """Pin a piece of the RAM for level 1, so that no request waits for all of it at once."""
        self.has_pinned_weights = True
        ranks = await self._call_extension("kvgate_pin_weights")
        self.is_fully_pinned = bool(ranks) and all(rank.get("is_done") for rank in ranks)

    async def sleep(self, level: int, model: str) -> None:
        began = now()
        self.level = level
        if level == 1:
            self.has_pinned_weights = self.is_fully_pinned = True
        else:
            self._canary = self._first_answer or await Canary.ask(self._client, model)
        # By default, /sleep would abort other clients' requests and empty LMCache's cache in RAM.
        await self._post(f"/sleep?level={level}&mode=wait&reset_connector=false")
        self.sleep_seconds = now() - began

    async def drop_weights(self) -> None:
        """Free the RAM of a sleeping engine's weights. It then wakes as from level 2."""
        self.level, self._canary = 2, self._canary or self._first_answer
        if await self._call_extension("kvgate_drop_weights"):
            self.has_pinned_weights = self.is_fully_pinned = False

    async def park(self) -> None:
        """Checkpoint a sleeping engine's CUDA state. If the driver refuses, it stays asleep."""
        self.is_parked = True
        outcome = await self._ask_plugin("/kvgate/park")
        if cause := outcome.get("failed"):
            raise EngineFault(cause)
        self.why_not_park = outcome.get("refused")
        self.is_parked = not self.why_not_park
        self._canary = self._canary or self._first_answer

    async def wake(self) -> None:
        self.level = self.level or (await self._client.stats()).sleep_level
        if self.is_parked:
            await self._restore()
        began = now()
        await self._take_gpu_memory()
        await self.check_canary()
        self._last_level = self.level or 2
        self.seconds_by_level[self._last_level] = now() - began
        self.level, self.is_parked = None, False
        self.wakes += 1

    async def after_foreign_wake(self) -> None:
        """Repair an engine that somebody else has woken.

        A plain /wake_up from level 2 leaves garbage in place of the weights, and any request
        that the engine then serves leaves garbage in its prefix cache.
        """
        if self.level == 2:
            await self._reload_weights()
            await self._post("/reset_prefix_cache?reset_running_requests=true")
            await self.check_canary()
        self.level = None

    async def check_canary(self) -> None:
        """After parking or level 2, raise EngineFault if the canary prompt's answer has changed.

        vLLM's reload misses some weights, such as a draft model's or those quantized at load.
        """
        if self._canary:
            await self._canary.check(self._client)
        self._canary = None

    def note_failure(self) -> None:
        """Stop choosing level 2 or parking, if the engine failed while it entered or left them."""
        self._has_failed_reload = self._has_failed_reload or self.level == 2
        if self.is_parked:
            self.why_not_park = "it has failed while it was being parked or restored"

    def note_process_ended(self) -> None:
        self.has_pinned_weights = self.is_fully_pinned = self.is_parked = False
        self._first_answer = None
        self.forget()

    def forget(self) -> None:
        """Forget the sleep's level and the canary, after a restart or another gateway's wake."""
        self.level = self._canary = None

    async def _restore(self) -> None:
        began = now()
        if outcome := await self._ask_plugin("/kvgate/unpark"):
            raise EngineFault(*outcome.values())
        self.restore_seconds = now() - began

    async def _take_gpu_memory(self) -> None:
        if self.level == 1:
            await self._post("/wake_up")
        else:
            await self._post("/wake_up?tags=weights")
            # If waking only the weights wakes the whole engine, the engine was merely paused, and
            # its weights need no reload.
            if await self._client.is_sleeping():
                await self._reload_weights()
                await self._post("/wake_up?tags=kv_cache")
        if await self._client.is_sleeping():
            raise EngineFault("it is still asleep")

    async def _reload_weights(self) -> None:
        method = "kvgate_reload_weights" if self.can_pin else "reload_weights"
        await self._post("/collective_rpc", {"method": method})

    async def _call_extension(self, method: str) -> list[dict[str, Any]]:
        """Return what each rank answers, or nothing if one has failed."""
        ranks = json.loads(await self._post("/collective_rpc", {"method": method}))["results"]
        if cause := next((rank["failed"] for rank in ranks if "failed" in rank), None):
            log.warning("An engine can't pin or free its weights' RAM ahead of time: %s", cause)
            self.can_pin = False
            return []
        return list(ranks)

    async def _ask_plugin(self, path: str, seconds: float | None = None) -> dict[str, str]:
        """Return {} on success, or else {"refused": cause} or {"failed": cause}."""
        status, reply = await self._client.call("POST", path, seconds=seconds)
        with suppress(*BAD_JSON):
            if status == 200:
                return dict(json.loads(reply))
        return {"failed": f"it answers {path} with {status}"}

    async def _post(self, path: str, body: object = None) -> bytes:
        status, reply = await self._client.call("POST", path, body, seconds=None)
        if status != 200:
            raise EngineFault(f"it answers {path.partition('?')[0]} with {status}")
        return reply
