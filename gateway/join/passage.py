"""Passes a front's request to one of this host's engines, and the reply back, as they are.

Parsing, usage and failover are the front's work. The host only holds a lease on the worker for each
request, so that it does not put a busy worker to sleep.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from engines.lifecycle.worker import Worker
from gateway.errors import Busy, ClientLeft, Interruption, Requeued, UpstreamError
from gateway.http import headers
from gateway.http.downstream import Downstream
from gateway.http.upstream import WorkerConnection
from gateway.priority import Priority
from gateway.request.fingerprint import Fingerprint
from gateway.runtime.service import Service
from gateway.scheduler.leases import Lease, Ticket

_NOT_TO_WORKER = headers.NOT_TO_WORKER - {b"x-request-id"}
_NOT_TO_FRONT = (headers.NOT_TO_CLIENT - {b"content-length"}) | {headers.UNSERVED}


async def pass_through(
    service: Service, client: Downstream, worker: Worker | None, target: str
) -> None:
    priority = client.header(headers.LEASE)
    try:
        with client.new_claim() as claim:
            body = await client.read_body(claim)
            if not worker or worker not in service.relay.upstreams:
                raise Requeued
            # A request without a priority is the front's own, as to /tokenize, and gets no lease.
            leased = _leased(service, client, worker, priority) if priority else nullcontext()
            with leased as lease, client.interruptible:
                await _exchange(service, client, worker, target, body, lease)
    except Busy as refusal:
        _give_back(client, f"its host refused it: {refusal}".encode())
    except Requeued:
        _give_back(client, headers.REQUEUED)
    except UpstreamError as error:
        assert worker
        worker.monitor.check_soon()
        _give_back(client, None if error.delivered else str(error).encode())
    except Interruption:
        _give_back(client, None)
    except ClientLeft:
        if worker:
            worker.activity.abandoned_requests += 1
        raise


@contextmanager
def _leased(
    service: Service, client: Downstream, worker: Worker, priority: bytes
) -> Iterator[Lease]:
    """Lease the worker at once, or raise Requeued. A request waits only in its front's queue."""
    if service.admission.is_draining or not worker.accepts_requests:
        raise Requeued
    ticket = Ticket(
        Fingerprint(),
        (worker,),
        priority=Priority(priority.decode()),
        bypasses_tiers=True,
        interrupt=client.interruptible.interrupt,
    )
    with service.admission, service.router.submitted(ticket):
        if not ticket.lease:
            raise Requeued
        yield ticket.lease


async def _exchange(
    service: Service,
    client: Downstream,
    worker: Worker,
    target: str,
    body: bytes,
    lease: Lease | None,
) -> None:
    to_worker = headers.without(_NOT_TO_WORKER, client.headers, None)
    upstream = service.relay.upstreams[worker]
    connection = await upstream.send(client.scope["method"], target, to_worker, (body,))
    try:
        # vLLM sends a stream's headers before the prefill. Wait for the first output, since until
        # then the front can still send the request elsewhere.
        opening = await connection.read()
        if lease:
            service.router.note_first_output(lease)
        client.begin(connection.status, headers.without(_NOT_TO_FRONT, connection.headers, None))
        client.write(opening)
        await _stream(connection, client, worker)
    finally:
        connection.close()


async def _stream(connection: WorkerConnection, client: Downstream, worker: Worker) -> None:
    is_stream = (connection.header(b"content-type") or b"").startswith(b"text/event-stream")

    def pass_on() -> bool:
        client.write(connection.take())
        worker.activity.outputs += is_stream
        return not client.is_full

    while not connection.is_complete:
        if not connection.has_news:
            await connection.data_arrived(pass_on)
        if not pass_on():
            await client.flush()
    client.write(connection.take(), is_last=True)
    await client.flush()


def _give_back(client: Downstream, cause: bytes | None) -> None:
    """Tell the front why its request was not served, or with no `cause`, drop the connection."""
    if cause and client.status is None:
        client.begin(Busy.status, [(headers.UNSERVED, cause), (b"content-length", b"0")])
        client.write(b"", is_last=True)
    else:
        client.hang_up()
