"""The gateway: it checks a request's key, chooses a worker for it, and relays the reply."""

__version__ = "0.3.0"
