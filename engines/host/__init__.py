"""This machine's GPUs, CPUs and memory, and which worker runs on which GPU."""
