"""Checks that need a GPU. Each is a script: `python -m loadtests.gpu.NAME --help`."""
