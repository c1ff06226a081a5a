"""Makes text from an engine, a client or a file safe to show in a log or a terminal."""


def printable(text: str) -> str:
    """Escape control characters, so that the text can't start a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str) -> str:
    return " ".join(text.split())
