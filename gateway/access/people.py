"""Finds the person for whom a key with `per_user` makes a request."""

import sys

from gateway.errors import BadRequest
from gateway.http.downstream import Downstream
from gateway.request.parse import parse

# An email address has at most this many characters.
MAX_USER_LENGTH = 254
# Open WebUI names its own requests in a header. No user waits for these, so they are background.
TITLE_TASK = b"title_generation"
BACKGROUND_TASKS = (TITLE_TASK, b"tags_generation", b"follow_up_generation")
TASK_HEADER = b"x-openwebui-task"
# Open WebUI asks for a title a moment before it sends the chat. An idle worker would start on the
# title, whatever its priority, so the chat is given this long to get there first.
TITLE_DELAY_SECONDS = 2.0


def user_in_headers(client: Downstream) -> str | None:
    for name in (b"x-openwebui-user-email", b"x-openwebui-user-id"):
        if value := client.header(name):
            return _checked(value.decode(errors="surrogateescape"), name.decode())
    return None


def user_in_body(raw: bytes, max_values: int = sys.maxsize) -> str | None:
    return _checked(user, "user") if (user := parse(raw, max_values).get("user")) else None


def _checked(user: object, origin: str) -> str:
    if isinstance(user, str) and len(user) <= MAX_USER_LENGTH and user.isprintable():
        return user
    rule = f"printable UTF-8 text of at most {MAX_USER_LENGTH} characters"
    raise BadRequest(f"`{origin}` names a person, and must be {rule}.", origin)
