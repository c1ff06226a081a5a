"""A probe takes the `kvgate` fixture, uses a part of the interface, and yields facts about it."""

from tests.compatibility.probes import commands, errors, python, serving, settings

PROBES = {
    "commands": commands.flags,
    "exit-statuses": commands.exit_statuses,
    "settings": settings.spellings,
    "python": python.names,
    "serving": serving.launched_gateway,
    "errors": errors.refusals_and_failures,
}
