"""The HTTP handlers: one for all relayed routes, and a file for each group of the gateway's own."""
