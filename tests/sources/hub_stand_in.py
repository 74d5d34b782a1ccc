"""As much of the Hugging Face hub as a download needs, served from a folder on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def commit_of(revision):
    return revision if re.fullmatch("[0-9a-f]{40}", revision) else hashlib.sha1(revision.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        self.moved = {}
        """Branches that now point to another revision's commit."""
        self.gated = False
        self.stalls = False
        self.stalled = threading.Event()
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def folder(self, repository, revision="main"):
        return self.root / repository / commit_of(self.moved.get(revision, revision))

    def publish(self, repository, files, revision="main"):
        for name, content in files.items():
            path = self.folder(repository, revision) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/api/models/"):
            repository, _, revision = (
                self.path.removeprefix("/api/models/").partition("?")[0].partition("/revision/")
            )
            self._list(repository, unquote(revision) or "main")
        elif not (file := re.fullmatch("/(.*)/resolve/([^/]*)/(.*)", self.path)):
            self._answer(404)
        elif self.server.gated:
            self._answer(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._serve(*map(unquote, file.groups()))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _list(self, repository, revision):
        folder = self.server.folder(repository, revision)
        if not folder.is_dir():
            status, code = (404, "RevisionNotFound") if folder.parent.is_dir() else (401, "RepoNotFound")
            self._answer(status, {"X-Error-Code": code})
            return
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
        self._answer(200, body=json.dumps({"id": repository, "sha": folder.name, "siblings": files}).encode())

    def _serve(self, repository, revision, name):
        folder = self.server.folder(repository, revision)
        body = (folder / name).read_bytes()
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": folder.name}
        if self.command == "GET":
            self.server.downloads.append(name)
        if self.command == "GET" and self.server.stalls:
            self._answer(200, headers | {"Content-Length": len(body)}, body[:-1])
            self.server.stalled.set()
            try:
                self.rfile.read(1)
            finally:
                self.server.hung_up.set()
        else:
            self._answer(200, headers, body)

    def _answer(self, status, headers=None, body=b""):
        self.send_response(status)
        # The real hub sends this warning, which huggingface_hub prints.
        defaults = {"Content-Length": len(body), "X-HF-Warning": "unauthenticated; please log in"}
        for name, value in (defaults | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
