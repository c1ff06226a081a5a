"""The folder that kvgate puts on an engine's PYTHONPATH. The gateway never imports from it."""
