"""A stand-in for the Hub's server, on loopback. Each repository is a list of commits."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

from huggingface_hub import constants


@dataclass
class Repo:
    private: bool = True
    commits: list = field(default_factory=lambda: [("initial commit", {})])  # each one's title, and all files after it

    @property
    def files(self):
        return self.commits[-1][1]

    @property
    def head(self):
        return f"{len(self.commits) - 1:040}"

    def commit(self, changes, title="Edit"):
        """Changes files, of which None deletes one."""
        self.commits.append((title, {path: new for path, new in (self.files | changes).items() if new is not None}))

    def entry(self, path, number):
        content = self.commits[number][1][path]
        while self.commits[number - 1][1].get(path) == content:
            number -= 1
        last = {"id": f"{number:040}", "title": self.commits[number][0], "date": "2026-01-01T00:00:00.000Z"}
        oid = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
        entry = {"type": "file", "path": path, "size": len(content), "oid": oid, "lastCommit": last}
        if path.endswith(".safetensors"):  # git has only a pointer to a large file
            entry |= {"oid": "0" * 40, "lfs": {"oid": hashlib.sha256(content).hexdigest(), "size": 1, "pointerSize": 1}}
        return entry


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        server, path = self.server, unquote(self.path.partition("?")[0])
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if self.headers["Authorization"] != "Bearer hf_writer" and (self.command == "POST" or "auth-check" in path):
            return self.reply(403, {"error": "no write access"})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name, is_private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            status = 409 if name in server.repos else 200
            server.repos.setdefault(name, Repo(asked.get("private", is_private)))
            return self.reply(status, {"url": f"{constants.ENDPOINT}/{name}"})
        parts = path.removeprefix("/api/models").split("/")
        name, (action, revision, *file) = "/".join(parts[1:3]), [*parts[3:], "", ""][: max(2, len(parts) - 3)]
        if name not in server.repos:
            return self.reply(404, {}, **{"X-Error-Code": "RepoNotFound"})
        repo = server.repos[name]
        if action == "preupload":
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [{"path": each["path"], **how} for each in json.loads(body)["files"]]})
        if action == "commit":
            return self.commit(name, repo, list(map(json.loads, body.splitlines())))
        if action == "tree":
            return self.reply(200, [repo.entry(each, int(revision)) for each in repo.commits[int(revision)][1]])
        if action == "resolve":
            content = repo.commits[int(revision)][1]["/".join(file)]
            return self.reply(200, content, ETag=hashlib.sha1(content).hexdigest(), **{"X-Repo-Commit": revision})
        return self.reply(200, {"id": name, "sha": repo.head, "private": repo.private})

    do_GET = do_HEAD = do_POST

    def commit(self, name, repo, lines):
        if not self.server.takes_commits:
            return self.reply(400, {"error": "out of quota"})
        if self.server.meanwhile:
            repo.commit(self.server.meanwhile.pop())
        header, *changes = (line["value"] for line in lines)
        if header.get("parentCommit", repo.head) != repo.head:
            return self.reply(412, {"error": "A commit has happened since."})
        files = {each["path"]: base64.b64decode(each["content"]) if "content" in each else None for each in changes}
        repo.commit(files, header["summary"])
        return self.reply(200, {"commitUrl": f"{constants.ENDPOINT}/{name}/commit/{repo.head}", "commitOid": repo.head})

    def reply(self, status, value, **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {**headers, "Content-Length": len(body), "Content-Type": "application/json"}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
