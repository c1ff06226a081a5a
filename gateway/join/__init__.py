"""What runs on a host under `kvgate join`. `gateway.hosts` is the front gateway's side."""
