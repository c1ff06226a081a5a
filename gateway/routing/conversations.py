"""Estimates how much KV one worker needs for the conversations that are in progress on it."""

from collections import deque
from typing import NamedTuple

from gateway.routing.fingerprint import Fingerprint
from gateway.routing.kv_usage import KvUsage
from gateway.routing.moving_average import MovingAverage

MAX_PAUSED = 4096


class _Pause(NamedTuple):
    prompt: Fingerprint
    began: float
    # The prompt's tokens that no running request shared when its request ended.
    own_tokens: int


class Conversations:
    """Keeps each prompt for a short while after its request has ended.

    An agent's next request repeats that prompt, so a conversation counts once, and needs no id.
    """

    def __init__(self) -> None:
        # The share of ended prompts' tokens that a later request soon used again.
        self.return_share = MovingAverage(0.0, 50)
        self.kv_usage = KvUsage()
        self._paused: deque[_Pause] = deque()

    def begin(self, prompt: Fingerprint) -> None:
        self.kv_usage.add(prompt)

    def pause(self, prompt: Fingerprint, own_tokens: int, now: float) -> None:
        self._paused.append(_Pause(prompt, now, own_tokens))

    def expire(self, until: float) -> None:
        """Forget the prompts whose requests ended before `until`."""
        paused, kv_usage = self._paused, self.kv_usage
        while paused and (paused[0].began < until or len(paused) > MAX_PAUSED):
            prompt, _, own_tokens = paused.popleft()
            tokens_before = kv_usage.tokens
            kv_usage.remove(prompt)
            if own_tokens:
                unused_share = min(1.0, (tokens_before - kv_usage.tokens) / own_tokens)
                self.return_share.add(1 - unused_share, weight=own_tokens)
