"""A host's repeated calls to its front's /join, which register it and fetch its settings."""

import asyncio
import logging
import math
import os
import re
import socket
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from engines.errors import SetupError
from engines.host.network import address_towards
from engines.tasks import now, until_set
from engines.text import printable
from engines.vllm.client import BAD_JSON, EngineClient, EngineFault
from engines.vllm.endpoint import Endpoint
from gateway.access.auth import JOIN_PATH
from gateway.fleet.worker_spec import safe_name
from gateway.hosts.protocol import JOB_NAME, Address, Hello, Welcome

log = logging.getLogger(__name__)

RENEW_SECONDS = 2.0
RETRY_SECONDS = 0.5


class Refused(SetupError):
    """The front has answered, and a further try would get the same answer."""


class Membership:
    def __init__(self, url: str, key: str, models: list[str], orphan_seconds: float | None) -> None:
        self.url = url
        # These are the settings that the front last gave.
        self.offer: dict[str, Any] = {}
        job, node = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURMD_NODENAME")
        name = safe_name((node or socket.gethostname()).partition(".")[0])[:64]
        job = job if job and job.isascii() and job.isdecimal() else None
        self.hello = Hello(format=1, name=f"{name}:{job}" if job else name, models=models, job=job)
        if re.match(JOB_NAME, job_name := os.environ.get("SLURM_JOB_NAME", "")):
            self.hello.job_name = job_name
        self.on_welcome: Callable[[Welcome], None] = lambda _: None
        # Setting this event makes `keep` call /join at once, rather than at its next interval.
        self.has_news = asyncio.Event()
        self._client = EngineClient(Endpoint(url, key=key))
        self._orphan_seconds = orphan_seconds or math.inf
        self._problem: str | None = None

    async def fetch_offer(self) -> None:
        """Wait for the front, which may have yet to start. Raise SetupError if it refuses."""
        began = now()
        async with aclosing(self):
            while not await self._call():
                if now() - began > self._orphan_seconds:
                    raise self._orphaned()
                await asyncio.sleep(RETRY_SECONDS)

    def own_address(self) -> str:
        """Return the local IP address that routes to the front. This blocks, and sends nothing."""
        try:
            return address_towards(str(urlsplit(self.url).hostname))
        except OSError as error:
            cause = f"Can't find the way to {self.url}: {error.strerror}."
            raise SetupError(cause, "Give this host's own address as --host.") from None

    async def keep(
        self,
        address: Address | None,
        is_followed: Callable[[], bool],
        on_new_offer: Callable[[], Awaitable[None]] | None,
    ) -> None:
        """Keep calling /join. Raise SetupError if no front connects for --orphan-timeout."""
        self.hello.address, followed_at = address, now()
        while True:
            offer, has_answered, is_wanted = self.offer, False, True
            try:
                has_answered = await self._call()
            except Refused as refusal:
                # The engines run on, since the front's settings may yet be put right.
                self._note_problem(str(refusal))
                # But a Slurm job that a front submitted and now refuses exits at --orphan-timeout.
                is_wanted = not self.hello.job_name
            if on_new_offer and self.offer is not offer:
                log.info("The front's settings have changed")
                await on_new_offer()
            followed_at = now() if is_wanted and is_followed() else followed_at
            if now() - followed_at > self._orphan_seconds:
                raise self._orphaned()
            # While a front is connected, the calls only poll for new settings, so they are rarer.
            seconds = 2 * RENEW_SECONDS if address and is_followed() else RENEW_SECONDS
            await until_set(self.has_news, seconds if has_answered else RETRY_SECONDS)

    async def say_farewell(self, failure: SetupError) -> None:
        """Tell the front why this host is exiting, so that the front's /status can show it."""
        self.hello.failure = str(failure)[:4000]
        async with aclosing(self):
            with suppress(EngineFault):
                await self._send_hello()

    async def aclose(self) -> None:
        """Close the connections, which belong to the running event loop."""
        await self._client.aclose()

    async def _send_hello(self) -> tuple[int, bytes]:
        return await self._client.call("POST", JOIN_PATH, self.hello.model_dump(mode="json"))

    async def _call(self) -> bool:
        """Return whether the front has answered, or raise Refused."""
        try:
            status, body = await self._send_hello()
        except EngineFault as fault:
            self._note_problem(f"Can't reach the front at {self.url}: {fault}. Trying on.")
            return False
        if status >= 500 or status == 429:
            self._note_problem(f"The front answers {status}: {_message_in(body)} Trying on.")
            return False
        if status != 200:
            hint = "Check KVGATE_JOIN_KEY." if status in (401, 403) else ""
            raise Refused(f"{self.url} refuses this host ({status}): {_message_in(body)}", hint)
        try:
            welcome = Welcome.model_validate_json(body)
        except ValueError:
            raise Refused(f"{self.url} is no kvgate.", "Check the URL.") from None
        if welcome.offer is not None:
            self.offer = _with_split_words(welcome.offer)
            self.hello.offer_digest = welcome.offer_digest
        hint = "If that lasts, open the port to the front, or give another --host or --port."
        self._note_problem(
            welcome.problem and f"The front has dropped this host: {welcome.problem} {hint}"
        )
        self.on_welcome(welcome)
        return True

    def _note_problem(self, problem: str | None) -> None:
        if problem and problem != self._problem:
            log.warning("%s", printable(problem))
        elif self._problem and not problem:
            log.info("The front answers")
        self._problem = problem

    def _orphaned(self) -> SetupError:
        seconds = self._orphan_seconds
        cause = f"No front has followed this host for {seconds:g} s (--orphan-timeout)."
        return SetupError(cause, self._problem or "")


def _with_split_words(offer: dict[str, Any]) -> dict[str, Any]:
    """Make each `engine_args` a tuple, which tells the settings that it is split into words."""
    for entry in offer.get("models", ()):
        entry["engine_args"] = tuple(entry.get("engine_args", ()))
    return offer


def _message_in(body: bytes) -> str:
    with suppress(*BAD_JSON):
        return printable(msgspec.json.decode(body)["error"]["message"][:1000])
    return "Its reply is not kvgate's."
