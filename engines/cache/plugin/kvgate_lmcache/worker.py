"""A vLLM worker's client for LMCache's server, extended to work with sleep mode."""

import logging
import threading
import time
from functools import partial
from typing import Any

from lmcache.integration.vllm.vllm_multi_process_adapter import LMCacheMPWorkerAdapter, send_ping

from .handles import offering

log = logging.getLogger(__name__)

# A sleep or a wake waits this long for a cache server that may be gone.
SERVER_SECONDS = 5
REGISTER_SECONDS = 60
_PING_SECONDS = 1
_POLL_SECONDS = 0.001


class WorkerAdapter(LMCacheMPWorkerAdapter):  # type: ignore[misc]
    """Unregisters the KV cache from LMCache's server at a sleep, and registers it at a wake.

    The server maps the worker's GPU memory, which would keep a sleep from freeing it. After a wake
    the same addresses hold new memory, which the server must map afresh.
    """

    def __init__(self, **arguments: Any) -> None:
        self._is_asleep = False
        self._is_registered = False
        # After a restart of the server, LMCache's heartbeat thread registers the KV cache again.
        # This lock keeps that from overlapping with a sleep, which unregisters it.
        self._registration = threading.RLock()
        super().__init__(**arguments)
        client = self.req_client
        client.register_kv_cache = partial(self._register_with_handles, client.register_kv_cache)

    @property
    def is_healthy(self) -> bool:
        """While this is false, LMCache skips stores and has vLLM recompute what it would load."""
        return self._is_registered and super().is_healthy

    def register_kv_caches(self, *args: Any, **kwargs: Any) -> None:
        super().register_kv_caches(*args, **kwargs)
        # LMCache starts its heartbeat only at the first transfer, so it would not notice if the
        # server restarted before then.
        self._ensure_heartbeat_started()

    def submit_store_request(self, request_id: str, *args: Any, **kwargs: Any) -> None:
        # Forget that this request's previous copy to RAM has finished. LMCache would take that to
        # mean this copy, and let vLLM reuse the blocks while they are still being read.
        self.finished_stores.discard(request_id)
        super().submit_store_request(request_id, *args, **kwargs)

    def sleep(self) -> None:
        with self._registration:
            self._is_asleep = True
            if not self._is_registered:
                return
            self._is_registered = False
            # The server handles calls in order, so a late answer can't undo the next registration.
            if not self.transfer_ctx.unregister().wait(SERVER_SECONDS):
                log.warning("The cache server does not answer, and may still hold GPU memory")

    def wake(self) -> None:
        """Register again. If the server is down, the worker serves without it until it is back."""
        self._is_asleep = False
        registering = threading.Thread(target=self._keep_registering, daemon=True)
        registering.start()
        registering.join(SERVER_SECONDS if super().is_healthy else 0)

    def _keep_registering(self) -> None:
        while not (self._is_asleep or self._is_registered):
            if send_ping(self.req_client, _PING_SECONDS):
                self._reregister_kv_caches_callback()
            time.sleep(0 if self._is_registered else _PING_SECONDS)

    def _send_register_kv_caches_request(self, kv_caches: Any) -> bool:
        with self._registration:
            if self._is_asleep:
                return True
            self._is_registered = bool(super()._send_register_kv_caches_request(kv_caches))
            return self._is_registered

    def _register_with_handles(self, register: Any, instance: int, tensors: Any, *rest: Any) -> Any:
        exported = [one for one in tensors if hasattr(one, "fd_payload") and one.fd_payload()]
        if not exported:
            return register(instance, tensors, *rest)
        try:
            with offering(dict(one.fd_payload() for one in exported)) as serve:
                reply = register(instance, tensors, *rest)
                deadline = time.monotonic() + REGISTER_SECONDS
                while not reply.query():
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    serve(_POLL_SECONDS)
                return reply
        finally:
            # An open descriptor would keep the memory allocated through a sleep.
            for one in exported:
                one.close()
