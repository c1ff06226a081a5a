"""Makes text from an engine, a client or a file safe to show in a log, terminal or sheet."""

import re

# This finds text that holds a secret: `://user:password@` in a URL, or a name such as `api_key`
# that is followed by `=` or `:`.
SECRET_TEXT = re.compile(
    r"""(?ix) ://[^\s"']*@
    | (
        (secret|passw(or)?d|credential|(api|access)[_-]key|(hf|auth|access|session)[_-]token) [\w-]*
        | \btoken
    ) ["']? \s* [=:]
    """
)
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+@\-\uff1d\uff0b\uff20\uff0d]")


def printable(text: str) -> str:
    """Escape control characters, so that the text can't start a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def spreadsheet_text(value: object) -> str:
    """Return a CSV cell. One that a spreadsheet would run as a formula gets an apostrophe."""
    text = "" if value is None else str(value).replace("\0", "")
    return f"'{text}" if _FORMULA.match(text) else text


def one_line(text: str) -> str:
    return " ".join(text.split())
