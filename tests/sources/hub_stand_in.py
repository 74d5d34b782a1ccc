"""As much of the Hugging Face hub as a download needs, served from a folder on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.downloads = []
        self.gated = False
        self.stalls = False
        self.stalled = threading.Event()
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def publish(self, repository, files):
        for name, content in files.items():
            path = self.root / repository / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/api/models/"):
            self._list(self.path.removeprefix("/api/models/").partition("?")[0])
        elif "/resolve/main/" not in self.path:
            self._answer(404)
        elif self.server.gated:
            self._answer(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._serve(*self.path[1:].split("/resolve/main/"))

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _list(self, repository):
        folder = self.server.root / repository
        if not folder.is_dir():
            self._answer(401, {"X-Error-Code": "RepoNotFound"})
            return
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
        self._answer(200, body=json.dumps({"id": repository, "sha": COMMIT, "siblings": files}).encode())

    def _serve(self, repository, name):
        body = (self.server.root / repository / name).read_bytes()
        headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": COMMIT}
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
