"""The front door: key check, routing and relay."""

__version__ = "0.1.0"
