"""What a front and its joined hosts say to each other.

A host posts a `Hello` to a front's /join every few seconds, and gets a `Welcome`. Each front then
connects to the host. It reads a stream of `Report`s, and posts its `Demand` when requests wait.
"""

import struct
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from pydantic import BaseModel, Field

from engines.cache.remote_tier import TierReport
from engines.lifecycle.remote import SafeName, WorkerReport
from engines.lifecycle.rights import Right
from gateway.fleet.leader import FollowerReport, Seat

REPORTS_PATH = "/reports"
DEMAND_PATH = "/demand"
# A front reaches a host's engine under this prefix, as in /workers/ID/v1/chat/completions.
WORKERS_PATH = "/workers/"

# A host reports at least this often, and a front repeats its demand this often.
HEARTBEAT_SECONDS = 1.0
# With no request waiting, a front still posts this often, so a host can tell if the front hangs.
IDLE_DEMAND_SECONDS = 30.0
MAX_HELLO_BYTES = 64 << 10
MAX_REPORT_BYTES = 16 << 20
MAX_HOSTS = 256
MAX_WORKERS = 1024
# A front names its Slurm jobs after a digest of its URL, and after their model.
JOB_NAME = r"^kvgate-[0-9a-f]{8}\.[!-~]{1,200}$"

_LENGTH = struct.Struct("!I")


class Address(BaseModel, frozen=True):
    """How to reach one `kvgate join` process. Each process has a new certificate and secret."""

    url: str = Field(pattern=r"^https://[A-Za-z0-9._:\[\]-]+:[0-9]{1,5}$", max_length=300)
    certificate: str = Field(max_length=4096)
    secret: str = Field(pattern=r"^[!-~]{16,200}$", repr=False)


class Hello(BaseModel):
    format: Literal[1]
    name: str = Field(pattern=r"^[A-Za-z0-9.:_-]{1,100}$")
    # The models that the host asks to serve. An empty list leaves the choice to the front.
    models: list[str] = Field([], max_length=256)
    # A host in a Slurm job gives the job's id, and also its name if a front submitted it.
    job: str | None = Field(None, pattern=r"^[0-9]{1,20}$")
    job_name: str | None = Field(None, pattern=JOB_NAME)
    # A host gives no address until it has its settings and listens.
    address: Address | None = None
    # A host that runs one rank of a multi-node engine sends this in place of `address`.
    follower: FollowerReport | None = None
    # The front sends the host's settings again only if they no longer have this digest.
    offer_digest: str | None = None
    # The host is exiting for this cause.
    failure: str | None = Field(None, max_length=4000)


class Welcome(BaseModel):
    offer_digest: str
    offer: dict[str, Any] | None
    # This says why the front can't use the host.
    problem: str | None = None
    seat: Seat | None = None


class Report(Struct, omit_defaults=True):
    """What has changed on a host since its last report. A worker that is gone is None."""

    workers: dict[SafeName, WorkerReport | None] = {}
    tiers: dict[str, TierReport | None] = {}
    problems: Annotated[list[str], msgspec.Meta(max_length=64)] = []
    is_leaving: bool = False
    is_reloading: bool = False
    # This echoes the last `Demand.serial`, so a front can wait for a report newer than its request.
    serial: int = 0
    # This is the host's clock, by which the front converts the report's other times to its own.
    time: float = 0


class Waiting(NamedTuple):
    """Requests that wait in the front for any one of these workers. It is a `Need` on the wire."""

    workers: list[str]
    since: float
    wait_seconds: float
    is_background: bool


class Claim(NamedTuple):
    """The front's wish that the host start or wake a worker. It is a `WakeClaim` on the wire."""

    worker: str
    since: float
    right: Right
    rival_load: float


class Demand(BaseModel):
    needs: list[Waiting] = []
    claims: list[Claim] = []
    # This is the front's clock, by which the host converts each `since` to its own.
    time: float = 0
    serial: int = 0
    # The front shows the host under this name. It is None until the host has reported.
    host_name: str | None = Field(None, max_length=200)


def framed(report: Report) -> bytes:
    packed = msgspec.msgpack.encode(report)
    return _LENGTH.pack(len(packed)) + packed


class ReportReader:
    """Cuts a stream of bytes into reports."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[Report]:
        """Yield each report that `data` completes. Raise ValueError if the stream is malformed."""
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if end > MAX_REPORT_BYTES:
                raise ValueError(f"it is over {MAX_REPORT_BYTES} bytes")
            if len(unread) < end:
                return
            packed = unread[_LENGTH.size : end]
            del unread[:end]
            yield msgspec.msgpack.decode(packed, type=Report)
