"""Makes S3 and the cache server fail under traffic, and compares each reply with one recomputed.

Every round sends requests at the same random times, so a request's TTFT can be compared with that
of its counterpart in a round that bypasses the tiers, queueing included.
"""

import itertools
import secrets
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import Random

import psutil

from engines.vllm.logprobs import FIRST_TOKEN, TOLERANCE, deviation
from loadtests.gpu.harness import (
    Completed,
    Gateway,
    S3Server,
    require,
    serving,
    token_ids,
    wait_for,
)

PROMPTS = 16
ROUND_REQUESTS = 32
REPLY_TOKENS = 8
# Recomputing every prompt would keep the GPU busy for this share of the time.
UTILIZATION = 0.4
MIN_ROUND_SECONDS = 6
# A fault begins just after this request of a round is sent, so that it meets a load in flight.
FAULT_AFTER_REQUEST = 8
FAULT_DELAY_SECONDS = 0.03
# From this long after a fault began, no request may wait MAX_EXTRA_SECONDS more than recomputing.
GRACE_SECONDS = 1.0
MAX_EXTRA_SECONDS = 0.2
MAX_REFILL_ROUNDS = 4
RESTART_SECONDS = 120


def ask(gateway: Gateway, prompt: list[int], *, recompute: bool = False) -> Completed:
    """Get a short reply with its first token's logprobs. `recompute` rules out every cache."""
    fields: dict[str, object] = {**FIRST_TOKEN}
    del fields["max_tokens"]
    if recompute:
        fields["cache_salt"] = secrets.token_hex(8)
        fields["kv_transfer_params"] = {"lmcache.skip_load": True, "lmcache.max_offload_tokens": 0}
    return gateway.complete(prompt, REPLY_TOKENS, **fields)


def prompt_of(tokens: int, seed: object) -> list[int]:
    """All these prompts end alike, so their replies differ only through the KV that is cached."""
    return token_ids(tokens - tokens % 256, seed) + token_ids(8, "question")


@dataclass(frozen=True)
class Sent:
    """One request of a round. Its times are in seconds since the round began."""

    prompt_number: int
    sent_at: float
    reply: Completed

    @property
    def first_token_at(self) -> float:
        return self.sent_at + self.reply.first_token_seconds


class Traffic:
    def __init__(self, gateway: Gateway, tokens: int) -> None:
        self._gateway = gateway
        self._prompts = [prompt_of(tokens, seed) for seed in range(PROMPTS)]
        self._cold = [ask(gateway, prompt) for prompt in self._prompts]
        pairs = itertools.pairwise(reply.logprobs for reply in self._cold)
        gap = statistics.median(itertools.starmap(deviation, pairs))
        require(gap > TOLERANCE, f"another prompt's KV would show: it moves a logprob by {gap:.2f}")
        prefill_seconds = statistics.median(reply.first_token_seconds for reply in self._cold)
        rate = min(UTILIZATION / prefill_seconds, ROUND_REQUESTS / MIN_ROUND_SECONDS)
        random = Random(0)
        gaps = [random.expovariate(rate) for _ in range(ROUND_REQUESTS)]
        self._due = list(itertools.accumulate(gaps))
        self._fault_at = self._due[FAULT_AFTER_REQUEST] + FAULT_DELAY_SECONDS
        self._recomputed = self._round(recompute=True)
        noise_seconds = self._extra_seconds(self._round(recompute=True))
        print(f"Each round sends {ROUND_REQUESTS} requests in {self._due[-1]:.1f} s")
        print(f"With no fault, recomputing again takes at most {noise_seconds:.3f} s longer")

    def until_s3_serves(self) -> None:
        """Send rounds until most requests load from S3. Otherwise a fault would affect nobody."""
        for _ in range(MAX_REFILL_ROUNDS):
            before = self._s3_hits()
            self._check_answers("S3 works", self._round())
            if (hits := self._s3_hits() - before) >= ROUND_REQUESTS / 2:
                break
        require(hits >= ROUND_REQUESTS / 2, f"{hits} of {ROUND_REQUESTS} requests load from S3")

    def check_through(self, what: str, fault: Callable[[], None]) -> None:
        requests = self._round(fault)
        self._check_answers(what, requests)
        extra_seconds = self._extra_seconds(requests)
        require(
            extra_seconds < MAX_EXTRA_SECONDS,
            f"{what}: after {GRACE_SECONDS:g} s, at most {extra_seconds:.3f} s over recomputing",
        )

    def check_through_server_crash(self) -> None:
        """A load that is in flight waits until its worker misses the cache server's heartbeat."""
        processes = psutil.Process(self._gateway.pid).children(recursive=True)
        server = next(process for process in processes if "--server-module" in process.cmdline())
        requests = self._round(server.kill)
        self._check_answers("the cache server is killed", requests)
        print(f"  That took at most {self._extra_seconds(requests):.1f} s over recomputing")
        wait_for(lambda: self._gateway.tier_is("ok"), RESTART_SECONDS, "the cache server is back")

    def _extra_seconds(self, requests: list[Sent]) -> float:
        """Return the longest wait beyond recomputing, counted from the end of the grace period."""
        grace_ends = self._fault_at + GRACE_SECONDS
        return max(
            request.first_token_at
            - max(request.sent_at, grace_ends)
            - recomputed.reply.first_token_seconds
            for request, recomputed in zip(requests, self._recomputed, strict=True)
        )

    def _check_answers(self, what: str, requests: list[Sent]) -> None:
        gap = max(
            deviation(self._cold[request.prompt_number].logprobs, request.reply.logprobs)
            for request in requests
        )
        cached = sum(request.reply.cached_tokens > 0 for request in requests)
        require(gap <= TOLERANCE, f"{what}: {cached} hits, logprobs are off by {gap:.2f} at most")

    def _round(
        self, fault: Callable[[], None] | None = None, *, recompute: bool = False
    ) -> list[Sent]:
        """Send each request when it is due. One that fails ends the run with its error."""
        began = time.monotonic()

        def sleep_until(at: float) -> None:
            time.sleep(max(0.0, began + at - time.monotonic()))

        def send(number: int, due: float) -> Sent:
            sleep_until(due)
            sent_at = time.monotonic() - began
            reply = ask(self._gateway, self._prompts[number % PROMPTS], recompute=recompute)
            return Sent(number % PROMPTS, sent_at, reply)

        with ThreadPoolExecutor(ROUND_REQUESTS) as threads:
            requests = threads.map(send, range(ROUND_REQUESTS), self._due)
            if fault:
                sleep_until(self._fault_at)
                fault()
            return list(requests)

    def _s3_hits(self) -> int:
        return int(self._gateway.call("/cache/report")[0]["tiers"]["s3"]["hits"])


def check_faults(serve: list[str], tokens: int, s3: S3Server) -> None:
    with serving(*serve) as gateway:
        require(gateway.tier_is("ok"), "the check at start-up passed")
        traffic = Traffic(gateway, tokens)
        traffic.until_s3_serves()
        traffic.check_through("S3 hangs", lambda: s3.process.send_signal(signal.SIGSTOP))
        traffic.check_through("S3 answers again", lambda: s3.process.send_signal(signal.SIGCONT))
        traffic.until_s3_serves()
        traffic.check_through("S3 loses its chunks", s3.restart)
        traffic.until_s3_serves()
        traffic.check_through_server_crash()
        traffic.until_s3_serves()
        traffic.check_through("S3 stops", s3.stop)
        require(not any(engine["restarts"] for engine in gateway.engines), "no worker restarted")
