"""Finds a reply's token counts, in any of the APIs, without parsing the rest of it."""

import re

from gateway.routing.ticket import Usage

_MAX_USAGE_BYTES = 1024
_COUNT = re.compile(
    rb'"(prompt|input|completion|output|cached|cache_read_input|cache_creation_input)_tokens"'
    rb": ?(\d{1,12})"
)


def find_usage(reply: bytes) -> Usage | None:
    # Quotes inside a JSON string are escaped, so generated text can't imitate the `usage` key.
    at = reply.rfind(b'"usage":')
    if at < 0:
        return None
    counts = dict(reversed(_COUNT.findall(reply, at, at + _MAX_USAGE_BYTES)))
    prompt = int(counts.get(b"prompt") or counts.get(b"input") or 0)
    cached = counts.get(b"cached")
    # In Anthropic's API, input_tokens leaves out the tokens that were read from or put in a cache.
    if cache_read := counts.get(b"cache_read_input"):
        prompt += int(cache_read) + int(counts.get(b"cache_creation_input", 0))
        cached = cache_read
    if not prompt:
        return None
    output = int(counts.get(b"completion") or counts.get(b"output") or 0)
    return Usage(prompt, output, int(cached) if cached else None)
