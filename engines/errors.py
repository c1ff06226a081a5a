"""Failures that the person running kvgate can mend."""

from pathlib import Path


class SetupError(Exception):
    """A cause and its mend, shown to the user in place of a traceback."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(f"{cause} {hint}".rstrip())
        self.cause = cause
        self.hint = hint


class StartError(SetupError):
    """A supervised process did not come up."""

    def __init__(self, cause: str, hint: str, *, evidence: str = "", attempts: int = 1) -> None:
        super().__init__(cause, hint)
        self.evidence = evidence
        self.attempts = attempts  # how many starts are worth making; 1 marks a wrong setting

    def report(self, name: str, log: Path) -> SetupError:
        lines = [f"{name} failed to start. {self.cause}"]
        if self.evidence:
            lines.append(f"  It said: {self.evidence}")
        return SetupError("\n".join(lines) + "\n ", f"To mend it: {self.hint}\n  Its log: {log}")
