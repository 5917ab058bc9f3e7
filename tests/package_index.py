"""A package index on loopback, serving real sdists that tests make."""

import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


def archive(files, top="demo-1.0/", extra=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(top + name)
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
        for member in extra:
            tar.addfile(member)
    return buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        index = self.server
        index.requests.append(self.path)
        if index.authorization not in (None, self.headers["Authorization"]):
            return self.send_error(401)
        if self.path == "/simple/demo/":
            links = (
                f'<a href="/{name}#sha256={hashlib.sha256(data).hexdigest()}">{name}</a>'
                for name, data in index.files.items()
            )
            body, cut = "".join(links).encode(), None
        elif self.path[1:] in index.files:
            body, cut = index.files[self.path[1:]], index.cut_after
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:cut])

    def log_message(self, *args):
        pass


class Index(HTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.authorization = None
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/simple/"
        self.files, self.requests, self.cut_after = {}, [], None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()
