"""OpenTelemetry, if the standard variables ask for it. Otherwise none of it is even imported."""

import os
from typing import TYPE_CHECKING

from engines.errors import SetupError

if TYPE_CHECKING:
    from gateway.telemetry.spans import Tracer


def from_environment() -> "Tracer | None":
    def setting(name: str) -> str:
        variables = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
        return next(filter(None, map(os.environ.get, variables)), "")

    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if setting("ENDPOINT") else "none")
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter not in ("otlp", "console"):
        raise SetupError(f"OTEL_TRACES_EXPORTER is {exporter}.", "Use otlp, console or none.")
    from gateway.telemetry.spans import Tracer

    return Tracer(exporter if exporter == "console" else setting("PROTOCOL") or "http/protobuf")
