"""Blanks the secrets in this process's command line, which `ps` shows to every user of the host."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator, Sequence

from engines.text import SECRET_TEXT

# The values of these flags are hidden. The pattern allows for vLLM's abbreviations, such as
# --api-k. Flags such as --engine-env are here because they can pass any secret on to vLLM.
_SECRET_FLAG = re.compile(
    r"--(api-k\w*|hf-t\w*|backend-api-key|join-key|redis-url|engine-(arg|env)|cache-option"
    r"|alert-webhook|prompt|messages|system(-prompt)?)"
)


def hide_secrets() -> None:
    """Overwrite the secrets in the memory from which the kernel reports the command line.

    Python has its own copy of the arguments, so `sys.argv` stays whole.
    """
    # The C library keeps the address of the first argument, and the others follow it.
    address = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "program_invocation_name").value or 0
    for word, shown in zip(sys.orig_argv, _shown_lengths(sys.orig_argv), strict=True):
        whole, visible = os.fsencode(word), len(os.fsencode(word[:shown]))
        if ctypes.string_at(address) != whole:
            return  # Something else has set a title, and the arguments are gone already.
        ctypes.memset(address + visible, ord("*"), len(whole) - visible)
        address += len(whole) + 1


def _shown_lengths(words: Sequence[str]) -> Iterator[int]:
    """Yield how many of each word's first characters may be shown."""
    is_secret = needs_value = False
    for word in words:
        if word.startswith("-") and not needs_value:
            name, equals, _ = word.partition("=")
            dashed = name.replace("_", "-")
            is_secret = bool(_SECRET_FLAG.fullmatch(dashed) or SECRET_TEXT.search(f"{name}="))
            # The word after --engine-arg is its value, even though it begins with a dash.
            needs_value = dashed == "--engine-arg" and not equals
            yield len(name + equals) if is_secret or SECRET_TEXT.search(word) else len(word)
        else:
            needs_value = False
            yield 0 if is_secret or SECRET_TEXT.search(word) else len(word)
