"""A forward proxy for one loopback server. Like Squid, it tunnels only TLS."""

import base64
import select
import socket
import threading
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

TLS_HANDSHAKE = b"\x16"


class Handler(BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            self._serve(self.request, self.server)

    def _serve(self, client, proxy):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := client.recv(1)):
                return
            head += byte
        method, target, _ = head.decode().split(" ", 2)
        endpoint = f"127.0.0.1:{proxy.target_port}"
        if proxy.login and b"Basic " + base64.b64encode(proxy.login.encode()) not in head:
            client.sendall(b"HTTP/1.1 407 Log in\r\ncontent-length: 0\r\n\r\n")
            return
        if (method, target) == ("CONNECT", endpoint):
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            head = client.recv(1)
            if head != TLS_HANDSHAKE:
                return
        elif not target.startswith(f"http://{endpoint}/"):
            return
        proxy.connections += 1
        with socket.create_connection(("127.0.0.1", proxy.target_port)) as server:
            server.sendall(head)
            while True:
                for source in select.select([client, server], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (server if source is client else client).sendall(data)


class ForwardProxy(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, target_port, login):
        super().__init__(("127.0.0.1", 0), Handler)
        self.target_port, self.login = target_port, login
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.connections = 0


@contextmanager
def forward_proxy(target_port, login=None):
    with ForwardProxy(target_port, login) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
