"""Prompt, block hashes, index, cost, lease. Nothing here knows HTTP."""
