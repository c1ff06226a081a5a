"""Compares logprobs to detect corrupt output, which an engine still returns with status 200."""

import math
from collections.abc import Mapping
from typing import Any

Logprobs = Mapping[str, float]

# A correctly loaded KV cache changes a logprob by about 0.1 at most, as a prefix cache hit does.
# A corrupt KV cache changes it by more than 1.
TOLERANCE = 0.4
# To compare two replies, each one's 5 likeliest tokens are looked up among the other's 20.
COMPARED = 5
REPORTED = 20
# The deviation of a reply whose logprobs are missing or NaN. JSON has no infinity.
_MAX_DEVIATION = 9999.0

# These request fields ask for the logprobs of a completion's first token.
FIRST_TOKEN = {
    "max_tokens": 1,
    "temperature": 0,
    "logprobs": REPORTED,
    "return_tokens_as_token_ids": True,
}


def of_first_token(completion: Any) -> Logprobs:
    return dict(completion["choices"][0]["logprobs"]["top_logprobs"][0])


def deviation(one: Logprobs, other: Logprobs) -> float:
    """Return the largest difference between two runs' logprobs for a likely token."""
    values = [*one.values(), *other.values()]
    if not (one and other and all(p is not None and math.isfinite(p) for p in values)):
        return _MAX_DEVIATION
    gaps = [0.0]
    for first, second in ((one, other), (other, one)):
        for token in sorted(first, key=first.__getitem__, reverse=True)[:COMPARED]:
            if token in second:
                gaps.append(abs(first[token] - second[token]))
            else:
                # A token that is missing from a reply's top logprobs is at most as likely as the
                # least likely token in them.
                gaps.append(first[token] - min(second.values()))
    return min(max(gaps), _MAX_DEVIATION)
