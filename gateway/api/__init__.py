"""The HTTP handlers: one for the routes that go to vLLM, and a file for each other group."""
