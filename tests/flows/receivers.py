"""Real HTTP and SMTP servers on loopback that record the messages they receive."""

import json
import socket
from contextlib import contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from types import SimpleNamespace

from aiosmtpd.controller import Controller


@contextmanager
def run_webhook():
    """Yield a receiver with an Apprise `url`, the (subject, body) `messages`, and a settable `failure_count`."""
    receiver = SimpleNamespace(messages=[], failure_count=0)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if receiver.failure_count:
                receiver.failure_count -= 1
                self.send_response(500)
            else:
                receiver.messages.append((payload["title"], payload["message"]))
                self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        receiver.url = f"json://127.0.0.1:{server.server_port}/secret-token"
        try:
            yield receiver
        finally:
            server.shutdown()


@contextmanager
def run_mail_server():
    """Yield a receiver with an Apprise `url` and the parsed email `messages`."""
    receiver = SimpleNamespace(messages=[])

    class Handler:
        async def handle_DATA(self, server, session, envelope):
            receiver.messages.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    controller = Controller(Handler(), hostname="127.0.0.1", port=port, server_hostname="localhost")
    controller.start()
    receiver.url = f"mailto://127.0.0.1:{port}?smtp=127.0.0.1&from=smoke@example.org&to=desk@example.org"
    try:
        yield receiver
    finally:
        controller.stop()
