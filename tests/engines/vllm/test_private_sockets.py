import os
import select
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from engines.cache.plugin.sitecustomize import close_listeners
from engines.host.placement import Placement
from engines.host.resources import GIB, Host
from engines.vllm.command import Recipe
from loadtests.gpu.sockets import doors_of, open_to_others

LISTEN = """
import socket, sys
port = socket.create_server(("127.0.0.1", 0))
names = f"\\0{sys.argv[1]}", sys.argv[1]
named = [socket.create_server(name, family=socket.AF_UNIX) for name in names]
print(flush=True), input()
"""


def environment_of(inherited, **own):
    recipe = Recipe(Path("vllm"), "m", [], own, inherited=inherited)
    return recipe.launch(
        Placement((), 1), Host((), 8, GIB), Path("/run/0.sock"), Path("l")
    ).environment


def test_only_a_models_own_variables_can_move_its_sockets():
    cluster = {"NCCL_SOCKET_IFNAME": "ib0", "VLLM_RPC_BASE_PATH": "/tmp"}
    environment = environment_of(cluster)
    assert [environment[name] for name in cluster] == ["lo", "/run"]
    assert environment_of({}, NCCL_SOCKET_IFNAME="ib0")["NCCL_SOCKET_IFNAME"] == "ib0"


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    environment = environment_of({"PYTHONPATH": str(tmp_path)})
    script = "import sys; print(type(sys.meta_path[0]).__name__)"
    said = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert said.split() == ["own", "OnImport"]


def test_a_closed_listener_keeps_its_connections_and_its_place_in_epoll():
    with socket.create_server(("127.0.0.1", 0)) as listener, select.epoll() as epoll:
        address = listener.getsockname()
        epoll.register(listener)
        with socket.create_connection(address) as client, listener.accept()[0] as peer:
            descriptors = [one.fileno() for one in (listener, epoll, peer)]
            close_listeners({fd: str(Path(f"/proc/self/fd/{fd}").readlink()) for fd in descriptors})
            client.sendall(b"x")
            assert peer.recv(1) == b"x"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        assert epoll.poll(0) == []
        epoll.unregister(listener)


def test_the_listing_finds_ports_and_abstract_sockets_open_and_a_private_folder_closed(tmp_path):
    path = str(tmp_path / "s")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LISTEN, path], **pipes) as child:
        child.stdout.readline()
        doors = [door for door in doors_of(os.getpid()) if f"({child.pid})" in door.process]
        exposed = [door.address.partition(":")[0] for door in open_to_others(doors)]
        child.communicate(b"\n")
    assert (len(doors), exposed) == (3, ["127.0.0.1", f"@{path}"])
