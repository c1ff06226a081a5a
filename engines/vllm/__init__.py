"""How to install, start and call vLLM, and how to read its logs and metrics."""
