"""Finds the name that was probably meant by a mistyped one."""

import difflib
from collections.abc import Iterable

# An unknown name that is this similar to one of vLLM's flags, from 0 to 1, is a typo. Any other may
# be a flag of a newer vLLM.
VLLM_FLAG_SIMILARITY = 0.85


def nearest(name: str, known: Iterable[str], cutoff: float = 0.8) -> str | None:
    """Return the known name that `name` most resembles, or None if none is similar enough."""
    matches = difflib.get_close_matches(name, list(known), 1, cutoff)
    return matches[0] if matches else None
