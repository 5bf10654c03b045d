"""As much of the Hugging Face Hub as a download needs, on loopback."""

import json
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

REPO = "owner/name"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.revisions = {}  # a branch, tag or commit -> (commit, files)
        self.failing, self.paths, self.repo = set(), [], REPO
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def push(self, files, *names):
        """`files` is a folder, or names and their bytes."""
        if not isinstance(files, dict):
            paths = filter(lambda path: path.is_file(), files.rglob("*"))
            files = {str(path.relative_to(files)): path.read_bytes() for path in paths}
        commit = sha1(repr(files).encode()).hexdigest()
        self.revisions |= dict.fromkeys([commit, *(names or ["main"])], (commit, files))
        return commit

    def fetched(self, ending):
        return [path for path in self.paths if path.endswith(ending)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.paths.append(path)
        if self.server.repo not in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        rest = path.partition(self.server.repo)[2]
        _, verb, revision, *name = (rest or "/revision/main").split("/", 3)
        if revision not in self.server.revisions:
            return self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        commit, files = self.server.revisions[revision]
        oids = {each: sha1(data).hexdigest() for each, data in files.items()}
        if verb == "revision":
            return self.answer(200, json.dumps({"id": REPO, "sha": commit}).encode())
        if verb == "tree":
            tree = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": oids[f]} for f in files
            ]
            return self.answer(200, json.dumps(tree).encode())
        if name[0] in self.server.failing:
            return self.answer(403, b"")
        return self.answer(200, files[name[0]], {"X-Repo-Commit": commit, "ETag": oids[name[0]]})

    do_HEAD = do_GET

    def answer(self, status, body, headers={}):  # noqa: B006
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
