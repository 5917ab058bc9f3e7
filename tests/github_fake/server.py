"""The HTTP server: tokens, git's smart protocol, a log of requests, and faults on demand."""

import base64
import contextlib
import json
import os
import subprocess
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from support import git

from github_fake import api
from github_fake.state import Repository, Token

PREFIX = "/api/v3"


@dataclass
class Exchange:
    """`template` is the route in GitHub's description, and None for git's requests."""

    verb: str
    path: str
    template: str | None = None
    query: dict = field(default_factory=dict)
    request: object = None
    status: int | None = None
    reply: object = None

    @property
    def writes(self):
        return self.verb != "GET" and not self.path.endswith("git-upload-pack")


@dataclass
class Fault:
    """What happens to the next `times` requests that match, once `skip` of them have passed.

    With `after`, the request takes effect first. `then` is called, and the answer is `status`. Without a status it
    is the true one, or with `hang` none at all.
    """

    verb: str = ""
    path: str = ""
    status: int | None = None
    message: str = "Server Error"
    headers: dict = field(default_factory=dict)
    after: bool = False
    hang: bool = False
    then: Callable | None = None
    times: int = 1
    skip: int = 0

    def strikes(self, exchange):
        if not self.times or self.verb not in ("", exchange.verb) or not exchange.path.endswith(self.path):
            return False
        self.skip -= 1
        self.times -= self.skip < 0
        return self.skip < 0


class FakeGitHub:
    TOKEN = "ghp_token0of0the0user0me"

    def __init__(self, root):
        self.root = root
        self.repositories = {}
        self.tokens = {self.TOKEN: Token("me")}
        self.log, self.faults, self.errors = [], [], []
        self.lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.api_url = self.url + PREFIX
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def create(self, name, source, parent=None, organization=False):
        """A repository that holds the branches and tags of the one at the path `source`."""
        path = self.root / f"{name}.git"
        path.mkdir(parents=True)
        git(path, "clone", "-q", "--bare", "--template=", source, ".")
        repo = Repository(name, path, f"{self.url}/{name}.git", parent, organization, {name.partition("/")[0]})
        self.repositories[name.lower()] = repo
        return repo

    def fork(self, repo, name, organization=False):
        return self.create(name, repo.path, repo, organization)

    def fail(self, *args, **options):
        self.faults.append(Fault(*args, **options))
        return self.faults[-1]

    @property
    def writes(self):
        """Every request so far that could change something, pushes included."""
        return [(exchange.verb, exchange.path) for exchange in self.log if exchange.writes]

    def may_write(self, token):
        return token.scopes is None or bool({"repo", "public_repo"} & set(token.scopes))

    def may_push(self, token, repo):
        return bool(token) and token.login in repo.writers


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def serve(self):
        hub, url = self.server.hub, urlsplit(self.path)
        exchange = Exchange(self.command, url.path.removeprefix(PREFIX), query=dict(parse_qsl(url.query)))
        with contextlib.suppress(ConnectionError):
            data = self.read_body()
            with hub.lock:
                hub.log.append(exchange)
                fault = next((fault for fault in hub.faults if fault.strikes(exchange)), Fault())
                if fault.then and not fault.after:
                    fault.then()
                if fault.after or not (fault.status or fault.hang):
                    answer = self.answer(hub, exchange, url, data)
                if fault.then and fault.after:
                    fault.then()
            if fault.hang:
                self.rfile.read(1)  # until the client gives up
            elif fault.status:
                self.send(fault.status, fault.headers, json.dumps({"message": fault.message}).encode())
            else:
                self.send(*answer)

    do_GET = do_POST = do_PATCH = serve

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        data = b""
        while size := int(self.rfile.readline(), 16):
            data += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return data

    def send(self, status, headers, body):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", **headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def token(self, hub):
        kind, _, secret = self.headers.get("Authorization", "").partition(" ")
        if kind == "Basic":
            secret = base64.b64decode(secret).decode().partition(":")[2]
        if secret and secret not in hub.tokens:
            raise api.Refusal(401, "Bad credentials")
        return hub.tokens.get(secret)

    def answer(self, hub, exchange, url, data):
        try:
            if url.path.startswith(PREFIX):
                return self.rest(hub, exchange, data)
            return self.git(hub, url, data)
        except api.Refusal as refusal:
            exchange.status, exchange.reply = refusal.status, refusal.body
            return refusal.status, {}, json.dumps(refusal.body).encode()
        except Exception as error:
            hub.errors.append(error)  # The client would take it for a lost connection.
            raise

    def rest(self, hub, exchange, data):
        assert self.headers["X-GitHub-Api-Version"] == "2022-11-28"
        exchange.template, values = api.find_route(exchange.verb, exchange.path)
        exchange.request = json.loads(data) if data else None
        call = api.Call(hub, self.token(hub), exchange.path, values, exchange.query, exchange.request)
        if call.token and call.token.scopes is not None:
            call.headers["X-OAuth-Scopes"] = ", ".join(call.token.scopes)
        exchange.reply = api.ROUTES[exchange.verb, exchange.template](call)
        exchange.status = 201 if exchange.verb == "POST" else 200
        return exchange.status, call.headers, json.dumps(exchange.reply).encode()

    def git(self, hub, url, data):
        name, _, rest = url.path[1:].partition(".git/")
        if not (repo := hub.repositories.get(name.lower())):
            raise api.Refusal(404, "Not Found")
        token = self.token(hub)
        if "git-receive-pack" in self.path and not (hub.may_push(token, repo) and hub.may_write(token)):
            raise api.Refusal(403 if token else 401, "Permission denied")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_PROJECT_ROOT": str(hub.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
            "PATH_INFO": f"/{repo.name}.git/{rest}",
            "QUERY_STRING": url.query,
            "REQUEST_METHOD": self.command,
            "REMOTE_USER": "pusher",
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        backend = ["git", "-c", "receive.autogc=false", "http-backend"]
        head, _, body = subprocess.run(backend, input=data, env=env, capture_output=True).stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body
