"""Wires a gateway's parts together, starts and stops them, and reloads the settings."""
