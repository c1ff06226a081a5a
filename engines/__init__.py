"""All knowledge of vLLM and GPUs, and a worker's life. Engines are always other processes."""
