"""The gateway's log, Prometheus metrics and OpenTelemetry traces."""
