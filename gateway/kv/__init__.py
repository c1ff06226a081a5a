"""A prompt's K and V tensors, from a real vLLM worker. Needs the `kv` extra."""

from gateway.kv.file import Capture, load
from gateway.kv.runner import capture

__all__ = ["Capture", "capture", "load"]
