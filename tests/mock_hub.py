"""A folder served on the loopback interface as a model on the Hub."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

NAME = "acme/model"
COMMIT = "c" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        revision, _, name = path.partition(f"/{NAME}/resolve/")[2].partition("/")
        revision = unquote(revision or path.partition("/revision/")[2] or "main")
        self.commit = hub.revisions.get(revision, revision)
        files = hub.commits.get(self.commit)
        hub.requests.append(path)
        if refusal := hub.on_request(self.command, path):
            self.reply(refusal[0], b"", refusal[1])
        elif f"/{NAME}/" not in f"{path}/":
            self.reply(401, b"", {"X-Error-Message": "Invalid username or password."})
        elif files is None:
            reason = f"Invalid rev id: {revision}"
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound", "X-Error-Message": reason})
        elif path.startswith(f"/api/models/{NAME}/tree"):
            listed = [{"path": n, "size": len(body), "oid": COMMIT} for n, body in files.items()]
            self.reply(200, json.dumps([entry | {"type": "file"} for entry in listed]).encode())
        elif path.startswith(f"/api/models/{NAME}"):
            listed = [{"rfilename": name} for name in files]
            info = {"id": NAME, "sha": self.commit, "siblings": listed}
            self.reply(200, json.dumps(info).encode())
        elif name in files:
            self.send_file(name, files[name])
        else:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send_file(self, name, body):
        hub, headers = self.server.hub, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(span[1]), min(len(body), int(span[2] or len(body)) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            return self.reply(206, body[start:stop], headers)
        fault = None
        if self.command == "GET":
            hub.downloads[name] += 1
            fault = hub.on_download(name)
        if fault == "refused":
            return self.reply(403, b"")
        if fault == "garbled":
            body = body[:-4] + b"oops"
        return self.reply(200, body, headers, cut=fault == "cut")

    def reply(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": self.commit}.items():
            self.send_header(key, str(value))
        for key, value in (headers or {}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *_):
        pass


def files_in(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@contextmanager
def mock_hub(folder, cache, monkeypatch):
    """`on_download` is told of each whole download, and may answer cut, garbled or refused.

    `on_request` is told of each method and path, and may answer with a status and headers.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        files = files_in(folder)
        server.hub = SimpleNamespace(files=files, downloads=Counter(), on_download=lambda _: None)
        server.hub.commits, server.hub.revisions = {COMMIT: files}, {"main": COMMIT}
        server.hub.requests, server.hub.on_request = [], lambda method, path: None
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
