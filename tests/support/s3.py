"""A small S3 server in memory, which a test can make misbehave. It checks no signatures."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        server, name = self.server, unquote(self.path[1:])
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        content, headers = server.objects.get(name), {}
        if server.status:
            status, content = server.status, b"<Error><Code>SlowDown</Code></Error>"
        elif self.command == "PUT":
            server.objects[name] = body
            server.puts.append(name)
            status, content = 200, b""
        elif content is None:
            status, content = 404, b"<Error><Code>NoSuchKey</Code></Error>"
        elif self.command == "DELETE":
            del server.objects[name]
            status, content = 204, b""
        elif span := self.headers.get("range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            headers["content-range"] = f"bytes {first}-{min(last, len(content) - 1)}/{len(content)}"
            status, content = 206, content[first : last + 1]
        else:
            status = 200
        self.send_response(status)
        for header, value in {"content-length": len(content), **headers}.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: server.cuts_after_bytes])
        self.close_connection = server.drops_connections or server.cuts_after_bytes is not None

    do_GET = do_HEAD = do_PUT = do_DELETE = handle_request


class S3Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """Stay quiet when a client hangs up, as the tests make clients do."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.puts = {}, []
        self.status = self.cuts_after_bytes = None
        self.drops_connections = False
        self.url = f"s3://127.0.0.1:{self.server_port}"
        self.flags = ("--s3-url", self.url, "--s3-disable-tls")


@contextmanager
def s3_in_memory():
    with S3Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
