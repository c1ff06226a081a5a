"""Posts to `alert_webhook` once when a problem begins, and once when it ends."""

import asyncio
import logging
import socket
from collections.abc import Callable

import httpx2

from engines.backoff import Backoff
from engines.tasks import now
from engines.text import one_line, printable
from gateway.config.live import LiveSettings
from gateway.telemetry.problems import Kind, Problem

log = logging.getLogger(__name__)

CHECK_SECONDS = 1.0
# A problem must last this long to be posted, and must stay away for this long to have ended.
SETTLE_SECONDS = 5.0
POST_SECONDS = 10
MAX_RETRY_SECONDS = 300
# These two limits keep a post below the 4,000 characters at which Slack would split it.
MAX_LINES = 8
MAX_LINE_LENGTH = 400

# Messages go between backticks, where only these characters could still make markup or a mention.
_AS_CODE = str.maketrans("`<>", "'\u2039\u203a")

_Id = tuple[Kind, str]


class Announcements:
    """Finds the problems that have begun or ended, and have not been posted successfully yet."""

    def __init__(self) -> None:
        self._open: dict[_Id, Problem] = {}
        # This has the time at which a problem began or ended, until that change has been posted.
        self._changed_at: dict[_Id, float] = {}

    def due(self, problems: list[Problem], moment: float, settle_seconds: float) -> list[Problem]:
        current = {(each.kind, each.subject): each for each in reversed(problems)}
        changed = sorted(current.keys() ^ self._open.keys())
        self._changed_at = {id: self._changed_at.get(id, moment) for id in changed}
        known = current | self._open
        return [known[id] for id in changed if moment - self._changed_at[id] >= settle_seconds]

    def is_open(self, problem: Problem) -> bool:
        return (problem.kind, problem.subject) in self._open

    def note_posted(self, problem: Problem) -> None:
        del self._changed_at[id := (problem.kind, problem.subject)]
        if not self._open.pop(id, None):
            self._open[id] = problem


class Alerts:
    def __init__(self, settings: LiveSettings, problems: Callable[[], list[Problem]]) -> None:
        self.problem: str | None = None
        self._settings = settings
        self._problems = problems
        self._announcements = Announcements()
        self._posting: asyncio.Task[bool] | None = None

    async def run(self) -> None:
        retries = Backoff(CHECK_SECONDS, MAX_RETRY_SECONDS)
        while True:
            await asyncio.sleep(retries.next_seconds())
            # A stop must not cut a post short, or `aclose` would send it a second time.
            self._posting = asyncio.create_task(self._post_news(SETTLE_SECONDS))
            if await asyncio.shield(self._posting):
                retries.reset()

    async def aclose(self) -> None:
        """Post the remaining news at once, so that a gateway that exits on a failure says why."""
        if self._posting:
            await asyncio.wait([self._posting])
        await self._post_news(settle_seconds=0)

    async def _post_news(self, settle_seconds: float) -> bool:
        """Post the changes that are due, if any. Return False if the post has failed."""
        settings, announcements = self._settings.current, self._announcements
        if not settings.alert_webhook:
            self.problem = None
            return True
        problems = [each for each in self._problems() if each.kind is not Kind.WEBHOOK]
        if not (news := announcements.due(problems, now(), settle_seconds)[:MAX_LINES]):
            return True
        gateway = f"kvgate on {socket.gethostname()}:{settings.port}"
        lines = [_line(gateway, each, has_ended=announcements.is_open(each)) for each in news]
        url = settings.alert_webhook.get_secret_value()
        if failure := await asyncio.to_thread(_post, url, "\n".join(lines)):
            if not self.problem:
                log.warning("An alert can't be posted to alert_webhook: %s", failure)
            self.problem = f"The last alert could not be posted to alert_webhook: {failure}."
            return False
        self.problem = None
        for problem in news:
            announcements.note_posted(problem)
        return True


def _line(gateway: str, problem: Problem, *, has_ended: bool) -> str:
    message = printable(one_line(problem.message))[:MAX_LINE_LENGTH].translate(_AS_CODE)
    return f"{'Resolved' if has_ended else 'Problem'} in {gateway}: `{message}`"


def _post(url: str, text: str) -> str | None:
    """Post the text, and return any failure's cause, without the URL, which is a secret."""
    try:
        with httpx2.stream("POST", url, json={"text": text}, timeout=POST_SECONDS) as reply:
            return None if reply.is_success else f"it answers {reply.status_code}"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        return type(error).__name__
