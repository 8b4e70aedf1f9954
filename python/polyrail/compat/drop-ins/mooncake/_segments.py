"""The one page of Mooncake's metrics port that a client needs: SGLang can wait for it to list a holder."""

import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import polyrail
from mooncake._store_setup import join_address

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def serve(host: str, port: int, master_host: str, master_port: int) -> None:
    master = join_address(_LOOPBACK.get(master_host, master_host), master_port)

    class Handler(BaseHTTPRequestHandler):
        timeout = 2

        def do_GET(self) -> None:
            if self.path != "/get_all_segments":
                return self.send_error(HTTPStatus.NOT_FOUND)
            try:
                with polyrail.Store(master, listen="127.0.0.1") as store:
                    names = [holder["name"] for holder in store.status()["holders"] if holder["mounts"]]
            except polyrail.Error:
                names = []
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.end_headers()
            self.wfile.write("".join(f"{name}\n" for name in names).encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(HTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    Thread(target=Server((host, port), Handler).serve_forever, daemon=True).start()
