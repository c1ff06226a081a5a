"""What vLLM needs to run one engine on several hosts, which it calls nodes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from engines.host.network import interface_of
from engines.vllm.command import Launch
from engines.vllm.flags import Flag

_REFUSED_FLAGS = {
    "nnodes|node-rank|headless|master-(addr|port)": "kvgate sets it for each host",
    "data-parallel-.+": "kvgate spans hosts only with tensor and pipeline parallelism",
    "enable-sleep-mode": "kvgate follows the memory of only one host",
    "lora-modules": "kvgate's copy of an adapter is on only one host",
    "kv-(transfer-config|offloading-.+)": "kvgate follows the cache of only one host",
}


def refusal_of(flags: Sequence[Flag]) -> str | None:
    """Name a flag that an engine on several hosts can't have, and say why."""
    for flag in flags:
        for pattern, reason in _REFUSED_FLAGS.items():
            if re.fullmatch(f"--({pattern})", flag.name):
                return f"{flag.name}: {reason}"
    return None


@dataclass(frozen=True)
class Node:
    """One host's place in one start of an engine. Rank 0 is the master, and has the API server."""

    rank: int
    master_address: str
    master_port: int
    # This host's IP address and network interface, on the route to the other hosts.
    address: str
    interface: str | None

    @classmethod
    def at(cls, address: str, rank: int, master_address: str, master_port: int) -> "Node":
        """Find the interface that has this address. This blocks."""
        return cls(rank, master_address, master_port, address, interface_of(address))

    def apply(self, launch: Launch) -> Launch:
        # Each library would guess the network differently: vLLM takes the route to the internet,
        # Gloo resolves the host's name, often to loopback, and NCCL takes the first interface.
        network = {"VLLM_HOST_IP": self.address}
        if self.interface:
            network["GLOO_SOCKET_IFNAME"] = self.interface
            network["NCCL_SOCKET_IFNAME"] = f"={self.interface}"
        # KVGATE_SPANS_HOSTS tells kvgate's plugin to leave PyTorch's TCP rendezvous in place.
        environment = {**network, **launch.environment, "KVGATE_SPANS_HOSTS": "1"}
        return replace(launch, environment=environment).with_flags(
            *("--node-rank", str(self.rank), *["--headless"] * bool(self.rank)),
            *("--master-addr", self.master_address, "--master-port", str(self.master_port)),
        )
