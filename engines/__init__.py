"""Everything that deals with vLLM and GPUs. vLLM always runs in a separate process."""
