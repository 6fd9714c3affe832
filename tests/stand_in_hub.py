"""The Hub's routes for kernel repositories, on loopback. It keeps every file as a regular one."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_stand_in_token"


class Refusal(Exception):
    """Its arguments are a status and the Hub's error code."""


def blob_id(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


class StandInHub(ThreadingHTTPServer):
    """After `writes_left` more changes, it drops the connection instead of making the next."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.commits, self.writes_left = {}, {}, float("inf")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def branches(self, repo):
        if repo not in self.repos:
            raise Refusal(404, "RepoNotFound")
        return self.repos[repo]

    def head(self, repo, revision):
        commit = self.branches(repo).get(revision, revision)
        if commit not in self.commits:
            raise Refusal(404, "RevisionNotFound")
        return commit

    def files(self, repo, revision):
        return self.commits[self.head(repo, revision)]

    def store(self, repo, branch, files):
        self.writes_left -= 1
        if self.writes_left < 0:
            raise ConnectionAbortedError
        commit = blob_id(b"%d" % len(self.commits))
        self.commits[commit] = files
        self.repos.setdefault(repo, {})[branch] = commit
        return commit

    def create(self, body):
        wanted = json.loads(body)
        assert wanted["type"] == "kernel"
        repo = f"{wanted['organization']}/{wanted['name']}"
        status = 409 if repo in self.repos else 200
        if status == 200:
            self.store(repo, "main", {".gitattributes": b""})
        return {"url": f"{self.url}/kernels/{repo}"}, status

    def branch(self, body, repo, name):
        if name in self.branches(repo):
            raise Refusal(409, None)
        self.store(repo, name, self.files(repo, "main"))
        return {}

    def refs(self, body, repo):
        branches = self.branches(repo).items()
        listed = [{"name": b, "ref": f"refs/heads/{b}", "targetCommit": c} for b, c in branches]
        return {"branches": listed, "tags": [], "converts": []}

    def info(self, body, repo, revision):
        commit = self.head(repo, revision or "main")
        siblings = [{"rfilename": path} for path in self.commits[commit]]
        return {"id": repo, "sha": commit, "siblings": siblings}

    def tree(self, body, repo, revision, folder, recursive):
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, content in self.files(repo, revision).items():
            if path.startswith(prefix):
                parts = path[len(prefix) :].split("/")
                for depth in range(1, len(parts) + 1 if recursive else 2):
                    name, kind = "/".join(parts[:depth]), "directory" if parts[depth:] else "file"
                    entry = {"type": kind, "size": len(content), "oid": blob_id(content)}
                    entries[name] = {"path": prefix + name, **entry}
        return list(entries.values())

    def preupload(self, body, repo, revision):
        known = {path: blob_id(content) for path, content in self.files(repo, revision).items()}
        paths = [file["path"] for file in json.loads(body)["files"]]
        usual = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [{"path": path, "oid": known.get(path), **usual} for path in paths]}

    def commit(self, body, repo, branch):
        files, head = dict(self.files(repo, branch)), self.head(repo, branch)
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", head) != head:
                raise Refusal(412, None)
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "deletedFile":
                del files[value["path"]]
        commit = self.store(repo, branch, files)
        return {"commitUrl": f"{self.url}/kernels/{repo}/commit/{commit}", "commitOid": commit}

    def resolve(self, body, repo, revision, path):
        if path not in self.files(repo, revision):
            raise Refusal(404, "EntryNotFound")
        content, commit = self.files(repo, revision)[path], self.head(repo, revision)
        return content, 200, {"ETag": f'"{blob_id(content)}"', "X-Repo-Commit": commit}


API = r"/api/kernels/([^/]+/[^/]+)"
ROUTES = {
    r"POST /api/repos/create": StandInHub.create,
    r"POST /api/validate-yaml": lambda hub, body: {},
    rf"POST {API}/branch/(.+)": StandInHub.branch,
    rf"POST {API}/preupload/(.+)": StandInHub.preupload,
    rf"POST {API}/commit/(.+)": StandInHub.commit,
    rf"GET {API}/refs": StandInHub.refs,
    rf"GET {API}(?:/revision/(.+))?": StandInHub.info,
    rf"GET {API}/tree/([^/ ]+)/?([^ ]*)( recursive)?": StandInHub.tree,
    r"(?:GET|HEAD) /kernels/([^/]+/[^/]+)/resolve/([^/]+)/(.+)": StandInHub.resolve,
}


class Handler(BaseHTTPRequestHandler):
    def answer(self, body):
        url = urlsplit(self.path)
        request = f"{self.command} {unquote(url.path)}"
        request += " recursive" * ("recursive=true" in url.query.lower())
        if self.command == "POST" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            raise Refusal(403, None)
        for pattern, route in ROUTES.items():
            if match := re.fullmatch(pattern, request):
                return route(self.server, body, *match.groups())
        raise Refusal(404, None)

    def serve(self):
        try:
            answer = self.answer(self.rfile.read(int(self.headers["Content-Length"] or 0)))
        except ConnectionAbortedError:
            return
        except Refusal as refusal:
            status, code = refusal.args
            answer = {"error": "refused"}, status, {"X-Error-Code": code} if code else {}
        answer = answer if isinstance(answer, tuple) else (answer,)
        content, status, headers = answer + (None, 200, {})[len(answer) :]
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = serve

    def log_message(self, *arguments):
        pass
