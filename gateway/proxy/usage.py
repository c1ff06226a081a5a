"""Finds a reply's token counts, in any of the APIs, without parsing the rest of it."""

import re

from gateway.routing.ticket import Usage

_SPAN = 1024
_COUNT = re.compile(
    rb'"(prompt|input|completion|output|cached|cache_read_input|cache_creation_input)_tokens"'
    rb": ?(\d{1,12})"
)


def find_usage(reply: bytes) -> Usage | None:
    # Within a string the quotes would be escaped, so a model's own words can't pass for this.
    if (at := reply.rfind(b'"usage":')) < 0:
        return None
    counts = dict(reversed(_COUNT.findall(reply, at, at + _SPAN)))
    prompt = int(counts.get(b"prompt") or counts.get(b"input") or 0)
    cached = counts.get(b"cached")
    if read := counts.get(b"cache_read_input"):  # Anthropic's input_tokens leaves these out
        prompt, cached = prompt + int(read) + int(counts.get(b"cache_creation_input", 0)), read
    output = int(counts.get(b"completion") or counts.get(b"output") or 0)
    return Usage(prompt, output, int(cached) if cached else None) if prompt else None
