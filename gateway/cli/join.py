"""The command `kvgate join`."""

from contextlib import closing
from typing import Any

import typer
import uvloop
from pydantic import TypeAdapter

from engines.errors import SetupError
from gateway.cli import arguments
from gateway.cli.options import option
from gateway.config import Settings, load_env_file
from gateway.config.environment import current_variables
from gateway.config.field_types import EngineUrl, Key, explained
from gateway.config.source import OF_A_HOST, flag_name
from gateway.fleet.engine_choice import install_engine
from gateway.fleet.run_dir import RunDir
from gateway.hosts.protocol import Address
from gateway.http.server import Listener
from gateway.join.certificate import write_certificate
from gateway.join.follower import Follower, is_for_a_follower
from gateway.join.host import run_host
from gateway.join.membership import Membership
from gateway.routing_logic import RoutingLogic
from gateway.telemetry import logs

_ANY_ADDRESS = ("0.0.0.0", "::")


def join(
    context: typer.Context,
    model: list[str] | None = option(None, "Run only this one of the front's models; repeatable."),
    orphan_timeout: float | None = option(None, "Exit after this long without a front.", min=1),
) -> None:
    """Offer this host's GPUs to the gateway at URL: `kvgate join URL [FLAGS]`.

    It needs KVGATE_JOIN_KEY. The flags of `serve` for engines and tiers override the front's.
    """
    load_env_file()
    url, key, words = _front_in(context.args)
    membership = Membership(url, key, model or [], orphan_timeout)
    uvloop.run(membership.fetch_offer())
    try:
        with closing(RunDir()) as home:
            (_follow if is_for_a_follower(membership.offer) else _host)(words, membership, home)
    except SetupError as error:
        uvloop.run(membership.say_farewell(error))
        raise


def _front_in(words: list[str]) -> tuple[str, str, list[str]]:
    """Return the front's URL, the key for it, and the words that follow the URL."""
    if not words or "://" not in words[0]:
        raise SetupError("The front's URL is missing.", "Run `kvgate join http://FRONT:8000`.")
    own = arguments.split(words[1:])[0]
    if refused := own.keys() - OF_A_HOST:
        name = "MODEL" if "model" in refused else flag_name(min(refused))
        hint = "Set that on the front, or narrow with --model."
        raise SetupError(f"A host takes no {name}.", hint)
    if not (key := own.get("join_key") or current_variables().get("KVGATE_JOIN_KEY")):
        raise SetupError("KVGATE_JOIN_KEY is not set.", "Give it the same value as on the front.")
    with explained("The front's URL: "):
        url = TypeAdapter(EngineUrl).validate_python(words[0])
    with explained("KVGATE_JOIN_KEY: "):
        return url, TypeAdapter(Key).validate_python(key).get_secret_value(), words[1:]


def _follow(words: list[str], membership: Membership, home: RunDir) -> None:
    def read_settings() -> Settings:
        return arguments.read_settings(words, membership.offer | {"host": _ANY_ADDRESS[0]})

    settings = read_settings()
    logs.configure(settings.log_level, settings.log_format)
    address = membership.own_address() if settings.host in _ANY_ADDRESS else settings.host
    uvloop.run(Follower(membership, read_settings, address, home).run())


def _host(words: list[str], membership: Membership, home: RunDir) -> None:
    """Run a gateway that serves the front. Its data is temporary, since the front records usage."""
    certificate_file, own_address = home.path / "host.pem", membership.own_address()
    certificate = write_certificate(certificate_file)
    fixed: dict[str, Any] = {
        "api_key": home.generated_key,
        "join_key": None,
        "ssl_certfile": certificate_file,
        "data_dir": home.path,
        # The front has already queued and routed each request, so use a policy that never queues.
        "routing_logic": RoutingLogic.LEASTREQUESTS,
    }

    def read_settings() -> Settings:
        of_front = membership.offer | {"host": own_address, "port": 0}
        settings = arguments.read_settings(words, of_front, fixed)
        # Bodies grow on their way here: the front adds fields, and when it resumes a broken stream
        # it appends the reply so far.
        return settings.model_copy(update={"max_body_size": 2 * settings.max_body_size + (1 << 20)})

    settings = read_settings()
    logs.configure(settings.log_level, settings.log_format)
    listener = Listener(settings)
    url = listener.url_at(own_address if settings.host in _ANY_ADDRESS else settings.host)
    address = Address(url=url, certificate=certificate, secret=home.generated_key)
    uvloop.run(run_host(install_engine(settings), read_settings, listener, address, membership))
