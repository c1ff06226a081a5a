"""Captures a prompt's K and V tensors from a real vLLM worker. This needs the `kv` extra."""

from gateway.kv.file import Capture, load
from gateway.kv.runner import capture

__all__ = ["Capture", "capture", "load"]
