"""Turns tracing on if the OTEL_* variables ask for it. Only then is OpenTelemetry imported."""

import os
from typing import TYPE_CHECKING

from engines.errors import SetupError

if TYPE_CHECKING:
    from gateway.telemetry.spans import Tracer


def from_environment() -> "Tracer | None":
    def setting(name: str) -> str:
        for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
        return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")

    default_exporter = "otlp" if setting("ENDPOINT") else "none"
    exporter = os.environ.get("OTEL_TRACES_EXPORTER") or default_exporter
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter not in ("otlp", "console"):
        raise SetupError(f"OTEL_TRACES_EXPORTER is {exporter}.", "Use otlp, console or none.")
    from gateway.telemetry.spans import Tracer

    if exporter == "console":
        return Tracer("console")
    return Tracer(setting("PROTOCOL") or "http/protobuf")
