"""How a front gateway manages the hosts that join it. `gateway.join` runs on those hosts."""
