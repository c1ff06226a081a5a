"""Admits the hosts that join a front, reads their reports, and drops those that are lost."""

import asyncio
import hashlib
import itertools
import logging
import secrets
import ssl
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from engines.lifecycle.remote import RemoteWorker
from engines.lifecycle.rights import WakeClaim
from engines.lifecycle.traffic import Need
from engines.lifecycle.worker import Worker
from engines.supervisor import Supervisor
from engines.tasks import cancel, now
from engines.text import one_line
from gateway.access.auth import Authenticator
from gateway.config import Settings
from gateway.config.keys import NamedKey
from gateway.config.live import LiveSettings
from gateway.errors import BadRequest, Busy, Unavailable
from gateway.fleet.leader import Leader
from gateway.hosts.directory import Directory
from gateway.hosts.host import Host, Swap
from gateway.hosts.link import HostLost, Link
from gateway.hosts.losses import Losses
from gateway.hosts.offer import offer_for, offer_of
from gateway.hosts.protocol import MAX_HOSTS, Address, Hello, Report, Welcome
from gateway.redis_client import RedisClient

log = logging.getLogger(__name__)

DIRECTORY_SECONDS = 1.0
# A host that can't be reached for this long is taken out of Redis, until it joins again.
UNREACHED_SECONDS = 60


class Members:
    def __init__(
        self,
        settings: LiveSettings,
        authenticator: Authenticator,
        supervisor: Supervisor,
        redis: RedisClient | None,
        swap: Swap,
    ) -> None:
        self.losses = Losses()
        self._settings = settings
        self._authenticator = authenticator
        self._supervisor = supervisor
        self._directory = Directory(redis, authenticator.by_identity) if redis else None
        self._swap = swap
        self._front_id = secrets.token_hex(8)
        self._hosts: dict[Address, Host] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        settings.subscribe(self._use_settings)

    def __iter__(self) -> Iterator[Host]:
        return (host for host in self._hosts.values() if host.has_reported)

    @property
    def problems(self) -> Iterator[str]:
        for loss in self.losses:
            yield f"The host {loss.name} is out of use: {loss.cause}"
        for host in self:
            yield from (f"On {host.name}: {problem}" for problem in host.problems)

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "name": host.name,
                "state": host.state,
                "url": host.hello.address and host.hello.address.url,
                "job": host.hello.job,
                "workers": len(host.workers),
            }
            for host in self
        ]

    def welcome(self, hello: Hello, key: NamedKey, leader: Leader | None) -> Welcome:
        """Answer /join. `leader` is given if the host is to run a rank of a multi-node engine."""
        settings, seat = self._settings.current, None
        offer = offer_of(settings, [leader.entry]) if leader else offer_for(settings, key, hello)
        digest = hashlib.sha256(msgspec.json.encode(offer)).hexdigest()
        if leader and hello.follower:
            seat = leader.hear(hello.name, hello.follower, hello.failure)
        elif hello.failure:
            cause = f"it has exited. {one_line(hello.failure)}"
            self.losses.note(hello.name, hello, cause, is_shown=True)
        elif hello.address:
            self._admit(hello, key)
            if self._directory:
                self._directory.add(hello, key)
        if hello.offer_digest and hello.offer_digest != digest and not self._may_reload(hello):
            digest = hello.offer_digest
        loss = self.losses.of(hello)
        return Welcome(
            offer_digest=digest,
            offer=None if digest == hello.offer_digest else offer,
            problem=loss.cause if loss else None,
            seat=seat,
        )

    async def forward(self, path: str, workers: Sequence[Worker], **query: object) -> list[Worker]:
        """POST `path` to the host of each remote worker, and return the workers that are local."""
        await asyncio.gather(*(self.ask("POST", path, w, **query) for w in workers if w.host))
        return [worker for worker in workers if not worker.host]

    async def ask(self, method: str, path: str, worker: Worker, **query: object) -> Any:
        """Call an admin route, such as /sleep, on a remote worker's host, for that worker."""
        host = next((host for host in self if worker in host.workers), None)
        if not (host and isinstance(worker, RemoteWorker)):
            raise Unavailable(f"{worker.name} is leaving with its host.")
        seconds = self._settings.current.queue_timeout + worker.timeouts.start_seconds
        return await host.link.call(method, path, {"id": worker.report.name} | query, seconds)

    def tell(self, needs: Sequence[Need], claims: Sequence[WakeClaim]) -> None:
        for host in self._hosts.values():
            host.tell(needs, claims)

    async def follow_directory(self) -> None:
        """Keep connecting to the hosts that other fronts have listed in Redis."""
        while self._directory:
            linked = [(host.hello, host.key) for host in self._hosts.values()]
            for hello, key in await self._directory.read(but_for=linked):
                if len(self._hosts) < MAX_HOSTS:
                    self._admit(hello, key)
            await asyncio.sleep(DIRECTORY_SECONDS)

    async def aclose(self) -> None:
        self._is_closed = True
        await cancel(self._tasks)

    def _may_reload(self, hello: Hello) -> bool:
        """Return whether a host may get new settings now. At most half of them reload at once."""
        host = self._hosts.get(hello.address) if hello.address else None
        others = sum(each.reloading_until > now() for each in self if each is not host)
        if others >= max(1, len(list(self)) // 2):
            return False
        if host:
            host.note_reload()
        return True

    def _use_settings(self, settings: Settings) -> None:
        for host in self._hosts.values():
            host.use_settings(settings)

    def _admit(self, hello: Hello, key: NamedKey) -> None:
        assert hello.address
        if hello.address in self._hosts or self._is_closed:
            return
        if len(self._hosts) >= MAX_HOSTS:
            raise Busy(f"The front has {MAX_HOSTS} hosts already.")
        try:
            link = Link(hello.address, self._front_id)
        except (ssl.SSLError, ValueError):
            raise BadRequest("The certificate can't be read.", "address") from None
        host = self._hosts[hello.address] = Host(hello, key, link, self._swap)
        host.use_settings(self._settings.current)
        task = self._supervisor.start_once(f"host {host.name}", self._follow(host))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _follow(self, host: Host) -> None:
        hello, key, cause = host.hello, host.key, None
        assert hello.address
        try:
            await host.link.follow(partial(self._on_report, host), partial(self._check_key, host))
        except HostLost as error:
            cause = str(error)
        finally:
            del self._hosts[hello.address]
            if not self._is_closed:
                host.drop(cause)
        is_lost = bool(cause) and not host.is_leaving
        # A dropped host may be tried again and fail again. Only its first loss is recorded.
        if not (loss := self.losses.of(hello)):
            cause = f"{cause}." if is_lost else None
            is_shown = is_lost and all(other.name != host.name for other in self)
            loss = self.losses.note(host.name, hello, cause, is_shown=is_shown)
        may_return = is_lost and now() - loss.since < UNREACHED_SECONDS
        if self._directory and not (may_return and self._authenticator.host_key(key.hash)):
            self._directory.remove(hello, key)

    def _on_report(self, host: Host, report: Report) -> None:
        if not host.has_reported:
            # Names are made unique only now, so that a dead host still listed in Redis takes none.
            taken = {other.name for other in self}
            names = itertools.chain([host.name], (f"{host.name}.{n}" for n in itertools.count(2)))
            host.name = next(name for name in names if name not in taken)
            host.link.set_host_name(host.name)
            if not report.is_leaving:
                log.info("The host %s has joined", host.name)
                self.losses.note_return(host.name, host.hello)
        host.note_report(report)

    def _check_key(self, host: Host) -> None:
        if not (key := self._authenticator.host_key(host.key.hash)):
            raise HostLost("its key is revoked, has expired or has a new secret")
        if key is not host.key:
            host.key = key
            host.use_settings(self._settings.current)
