"""The routing policies, by the names that production-stack's router gives them."""

from enum import StrEnum


class RoutingLogic(StrEnum):
    KVAWARE = "kvaware"
    PREFIXAWARE = "prefixaware"  # kvgate treats prefixaware as another name for kvaware.
    ROUNDROBIN = "roundrobin"
    SESSION = "session"
