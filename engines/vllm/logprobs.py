"""Compares logprobs to detect corrupt output, which an engine still returns with status 200."""

from collections.abc import Mapping
from typing import Any

Logprobs = Mapping[str, float]

# A correctly loaded KV cache changes a logprob by about 0.1 at most, as a prefix cache hit does.
# A corrupt KV cache changes it by more than 1.
TOLERANCE = 0.4
# Each run's 5 likeliest tokens are looked up among the other run's 20 likeliest.
COMPARED = 5
REPORTED = 20
# Two runs can't be compared if one has no logprobs. JSON has no infinity, so this stands for it.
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
    if not one or not other:
        return _MAX_DEVIATION
    gaps = [0.0]
    for first, second in ((one, other), (other, one)):
        for token in sorted(first, key=first.__getitem__, reverse=True)[:COMPARED]:
            if token in second:
                gaps.append(abs(first[token] - second[token]))
            else:
                # A token that a run did not report is no likelier than the last one it reported.
                gaps.append(first[token] - min(second.values()))
    return min(max(gaps), _MAX_DEVIATION)
