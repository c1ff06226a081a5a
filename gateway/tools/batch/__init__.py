"""A file of requests, run through a gateway."""
