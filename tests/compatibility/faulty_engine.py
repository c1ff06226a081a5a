"""A stand-in engine that starts at once. It fails if a prompt says "refuse", "hang" or "crash"."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith(("/health", "/v1/models")):
            self.reply(200, {"data": [{"id": self.server.model}]})
        else:
            self.reply(404, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if b"refuse" in body:
            self.reply(400, {"error": {"message": "Tools require --tool-call-parser to be set"}})
        elif b"hang" in body:
            self.server.is_hanging.set()
            self.rfile.read()  # This returns when the client closes the connection.
        elif b"crash" in body:
            self.server.shutdown()
            self.server.socket.close()
        else:
            self.reply(200, {})

    def reply(self, status, document):
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def faulty_engine(model):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.model = model
        server.is_hanging = Event()
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        try:
            yield server
        finally:
            server.shutdown()
