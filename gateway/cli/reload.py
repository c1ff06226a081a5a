"""The `kvgate reload` command."""

from gateway.cli.common_options import UrlOption
from gateway.tools.client import GatewayClient


def reload(url: UrlOption = None) -> None:
    """Make the gateway read its settings again. If they are invalid, it keeps the old ones."""
    result = GatewayClient.find(url).call("POST", "/reload")
    print("Reloaded.")
    if result["needs_restart"]:
        print(f"These change only with a restart: {', '.join(result['needs_restart'])}")
