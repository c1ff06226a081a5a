"""A small S3 server in memory, which a test can make misbehave. It checks no signatures."""

import threading
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

KEYS_PER_PAGE = 20


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        name = unquote(path[1:])
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        server.calls.append((self.command, name))
        server.tokens.add(self.headers["x-amz-security-token"])
        content, headers = server.objects.get(name), {}
        if status := server.status or server.fails_at.get(len(server.calls)):
            content = b"<Error><Code>SlowDown</Code></Error>"
        elif not name and "list-type=2" in query:
            status, content = 200, server.listing(dict(parse_qsl(query)))
        elif self.command == "PUT" and content is not None and "if-none-match" in self.headers:
            status, content = 412, b"<Error><Code>PreconditionFailed</Code></Error>"
        elif self.command == "PUT":
            server.objects[name], server.written_at[name] = body, time.time()
            server.puts.append(name)
            status, content = 200, b""
        elif self.command == "DELETE":
            server.objects.pop(name, None)
            status, content = 204, b""
        elif content is None:
            status, content = 404, b"<Error><Code>NoSuchKey</Code></Error>"
        elif span := self.headers.get("range"):
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            headers["content-range"] = f"bytes {first}-{min(last, len(content) - 1)}/{len(content)}"
            status, content = 206 if first < len(content) else 416, content[first : last + 1]
        else:
            status = 200
            headers["last-modified"] = formatdate(server.written_at.get(name, 0), usegmt=True)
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
        self.objects, self.written_at, self.puts, self.calls = {}, {}, [], []
        self.tokens = set()
        self.status = self.cuts_after_bytes = None
        self.fails_at = {}  # The status with which to answer the nth call.
        self.drops_connections = False
        self.url = f"s3://127.0.0.1:{self.server_port}"
        self.flags = ("--s3-url", self.url, "--s3-disable-tls")

    @property
    def chunks(self):
        return [name for name in list(self.objects) if name.endswith(".data")]

    def listing(self, query):
        objects, after = dict(self.objects), query.get("continuation-token", "")
        names = sorted(n for n in objects if n.startswith(query.get("prefix", "")) and n > after)
        page = names[: min(KEYS_PER_PAGE, int(query.get("max-keys", 1000)))]
        xml = f"<IsTruncated>{str(page != names).lower()}</IsTruncated>"
        if page != names:
            xml += f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>"
        for name in page:
            at = datetime.fromtimestamp(self.written_at.get(name, 0), UTC).isoformat()
            xml += f"<Contents><Key>{escape(name)}</Key><Size>{len(objects[name])}</Size>"
            xml += f"<LastModified>{at}</LastModified></Contents>"
        return f"<ListBucketResult>{xml}</ListBucketResult>".encode()


@contextmanager
def s3_in_memory():
    with S3Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
