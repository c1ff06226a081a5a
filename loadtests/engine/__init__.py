"""A stand-in for `vllm serve`."""
