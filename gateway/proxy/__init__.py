"""The relay to a worker, and failover."""
