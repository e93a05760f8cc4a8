"""The Hub's side of an upload through Git LFS, on the loopback interface."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants

TOKEN = "hf_standin"
_REPO = r"(?P<name>[\w.-]+/[\w.-]+)"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=lambda: {".gitattributes": b""})
    commits: int = 1

    @property
    def head(self):
        return f"{self.commits:040x}"


@dataclass
class Hub:
    address: str
    repositories: dict = field(default_factory=dict)
    objects: dict = field(default_factory=dict)  # large files, by SHA-256
    uploads: list = field(default_factory=list)
    requests: list = field(default_factory=list)
    on_request: object = lambda method, path: None  # may answer with a status


def _is_large(name):
    return name.endswith((".safetensors", ".gguf", ".pt"))


def _oid(name, content):
    if _is_large(name):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        self.hub, path = self.server.hub, urlsplit(self.path).path
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.hub.requests.append(f"{self.command} {path}")
        status, content = self.answer(path)
        reply = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = handle_any

    def answer(self, path):
        if status := self.hub.on_request(self.command, path):
            return status, {"error": "The stand-in says no"}
        if path.startswith("/storage/"):  # Signed addresses get no token.
            return self.store(path.removeprefix("/storage/"))
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid username or password."}
        for pattern, method in {
            "POST /api/repos/create": self.create,
            "POST /api/validate-yaml": lambda: (200, {}),
            f"GET /api/models/{_REPO}(/revision/main)?": self.info,
            rf"GET /api/models/{_REPO}/tree/\w+": self.tree,
            f"PUT /api/models/{_REPO}/settings": self.settings,
            f"POST /api/models/{_REPO}/preupload/main": self.modes,
            rf"POST /{_REPO}\.git/info/lfs/objects/batch": self.batch,
            f"POST /api/models/{_REPO}/commit/main": self.commit,
        }.items():
            if found := re.fullmatch(pattern, f"{self.command} {path}"):
                self.name = found.groupdict().get("name")
                self.repo = self.hub.repositories.get(self.name)
                return (404, {}) if self.name and not self.repo else method()
        return 404, {}

    def is_private(self):
        asked = json.loads(self.body)
        return asked.get("private") or asked.get("visibility") == "private"

    def create(self):
        name = "{organization}/{name}".format(**json.loads(self.body))
        status = 409 if name in self.hub.repositories else 200
        self.hub.repositories.setdefault(name, Repository(self.is_private()))
        return status, {"url": f"{self.hub.address}/{name}"}

    def info(self):
        return 200, {"id": self.name, "sha": self.repo.head, "private": self.repo.private}

    def tree(self):
        return 200, [
            {"type": "file", "path": name, "size": len(content), "oid": _oid(name, content)}
            for name, content in self.repo.files.items()
        ]

    def settings(self):
        self.repo.private = self.is_private()
        return 200, {}

    def modes(self):
        there = self.repo.files
        return 200, {
            "files": [
                {"path": name, "uploadMode": "lfs" if _is_large(name) else "regular"}
                | {"shouldIgnore": False, "oid": _oid(name, there[name]) if name in there else None}
                for name in (file["path"] for file in json.loads(self.body)["files"])
            ]
        }

    def batch(self):
        objects = json.loads(self.body)["objects"]
        for each in objects:
            if each["oid"] not in self.hub.objects:
                each["actions"] = {"upload": {"href": f"{self.hub.address}/storage/{each['oid']}"}}
        return 200, {"transfer": "basic", "objects": objects}

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            return 400, {}
        self.hub.objects[oid] = self.body
        self.hub.uploads.append(oid)
        return 200, {}

    def commit(self):
        files = dict(self.repo.files)
        for line in map(json.loads, self.body.splitlines()):
            match line["key"], line["value"]:
                case "header", {"parentCommit": parent} if parent != self.repo.head:
                    return 412, {"error": "A commit has happened since."}
                case "file", {"path": name, "content": content}:
                    files[name] = base64.b64decode(content)
                case "lfsFile", {"path": name, "oid": oid}:
                    files[name] = self.hub.objects[oid]
                case "deletedFile", {"path": name}:
                    del files[name]
        self.repo.files, self.repo.commits = files, self.repo.commits + 1
        url = f"{self.hub.address}/{self.name}/commit/{self.repo.head}"
        return 200, {"commitUrl": url, "commitOid": self.repo.head}

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(monkeypatch):
    """Within this, huggingface_hub knows no other address and no other token."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "ENDPOINT", server.hub.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", "")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
