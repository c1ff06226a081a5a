"""The variables that put an engine's sockets in the private run folder.

engines/cache/plugin/sitecustomize.py moves the sockets that no variable can.
"""

from pathlib import Path


def private_variables(run_folder: Path) -> dict[str, str]:
    """Return the variables that replace those which the engine would inherit."""
    return {
        # vLLM's processes talk to each other through ZMQ sockets in this folder.
        "VLLM_RPC_BASE_PATH": str(run_folder),
        # A worker lives on one host, whatever a cluster's settings say for jobs that span several.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Gloo must connect its ranks at once, since its port is then closed.
        "TORCH_GLOO_LAZY_INIT": "0",
        # NCCL's diagnostics would answer anyone on port 28028.
        "NCCL_RAS_ENABLE": "0",
    }
