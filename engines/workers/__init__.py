"""A worker's state machine, and the health checks that drive it."""
