"""Failures that the person running kvgate can fix."""

from collections.abc import Iterator
from pathlib import Path


class SetupError(Exception):
    """A cause and a hint on how to fix it. The user sees these in place of a traceback."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(f"{cause} {hint}".rstrip())
        self.cause = cause
        self.hint = hint


class StartError(SetupError):
    """A supervised process failed to start.

    `evidence` is the line of its log that shows the cause. `attempts` is how many starts are worth
    trying: 1 for a wrong setting, and more for a failure that could be temporary. A cause that
    `is_public` names no path or host, so any client may see it.
    """

    def __init__(
        self,
        cause: str,
        hint: str,
        *,
        evidence: str = "",
        attempts: int = 1,
        is_public: bool = False,
    ) -> None:
        super().__init__(cause, hint)
        self.evidence = evidence
        self.attempts = attempts
        self.is_public = is_public

    def report(self, name: str, log: Path) -> SetupError:
        """Build the message with which kvgate gives up on the process."""
        lines = [f"{name} failed to start. {self.cause}"]
        if self.evidence:
            lines.append(f"  It said: {self.evidence}")
        return SetupError("\n".join(lines) + "\n ", f"Fix: {self.hint}\n  Log: {log}")


class UnreadableGpuUuid(StartError):
    """This vLLM can't read UUIDs in CUDA_VISIBLE_DEVICES, so its next start gets indices."""


class OutOfResources(StartError):
    """The gateway itself had no file descriptor, process or memory left for a start."""


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and each that led to it. HTTP libraries wrap the system's own errors."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
