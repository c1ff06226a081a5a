"""Tells a right answer from garbage, which an engine serves with the same 200."""

from collections.abc import Mapping
from typing import Any

Logprobs = Mapping[str, float]

# Right loads move a logprob by about 0.1 at most, as a cold and a warm run do; garbage by over 1.
TOLERANCE = 0.4
COMPARED, REPORTED = 5, 20  # each run's top 5 are looked for in the other's top 20

FIRST_TOKEN = {
    "max_tokens": 1,
    "temperature": 0,
    "logprobs": REPORTED,
    "return_tokens_as_token_ids": True,
}


def of_first_token(completion: Any) -> Logprobs:
    return dict(completion["choices"][0]["logprobs"]["top_logprobs"][0])


def deviation(one: Logprobs, other: Logprobs) -> float:
    """The largest disagreement on a likely token. One that is missing can at best be the last."""
    gaps = [0.0 if one and other else float("inf")]
    for ours, theirs in ((one, other), (other, one)):
        floor = min(theirs.values(), default=0.0)
        for token in sorted(ours, key=ours.__getitem__, reverse=True)[:COMPARED]:
            gaps.append(
                abs(ours[token] - theirs[token]) if token in theirs else ours[token] - floor
            )
    return min(max(gaps), 9999.0)
