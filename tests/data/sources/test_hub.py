"""A data set on a hub that is served on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

COMMIT = "c0ffee" * 6 + "abcd"
CARD = """---
configs:
- {config_name: table, data_files: [{split: train, path: train.csv}, {split: test, path: test.csv}]}
- {config_name: nested, field: inner, data_files: [{split: only, path: nested.json}]}
---
"""
FILES = {
    "README.md": CARD.encode(),
    "train.csv": b"prompt,completion\nNA,007\n",
    "test.csv": b"prompt,completion\nq,1.50\n",
    "nested.json": b'{"inner": [{"prompt": "a", "completion": "b"}]}',
}
# The hub's client reads its address once, on import; so it gets a process of its own.
CLIENT = """
import json, sys
from raytrain_app import JobError
from tests.data.sources.reading import opened
for options in json.loads(sys.argv[1]):
    try:
        data = opened(**{"path": "org/set", **options})
        print(json.dumps([data.pinned.revision, *(list(row.columns.values()) for row in data.rows())]))
    except JobError as error:
        print(json.dumps(str(error)))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        name = path.rpartition("/")[2]
        entries = [{"type": "file", "path": n, "size": len(b), "oid": sha1(b).hexdigest()} for n, b in FILES.items()]
        if "/org/set" not in path:
            return self.reply(404, b"", **{"X-Error-Code": "RepoNotFound"})
        if "/revision/" in path and name not in ("main", COMMIT):
            return self.reply(404, b"", **{"X-Error-Code": "RevisionNotFound"})
        if "/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.reply(200, json.dumps([entry for entry in entries if entry["path"] in asked]).encode())
        if path.endswith(f"/tree/{COMMIT}"):
            return self.reply(200, json.dumps(entries).encode())
        if path.startswith("/api/") and "/tree/" not in path:
            info = {"id": "org/set", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            return self.reply(200, json.dumps(info).encode())
        if name not in FILES:
            return self.reply(404, b"", **{"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        return self.reply(200, FILES[name], ETag=sha1(FILES[name]).hexdigest(), **{"X-Repo-Commit": COMMIT})

    do_HEAD = do_POST = do_GET

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


CASES = [
    ({"config": "table"}, [COMMIT, ["NA", "007"]]),
    ({"config": "table", "split": "test", "revision": "main"}, [COMMIT, ["q", "1.50"]]),
    ({"config": "nested", "key": "data.eval"}, [COMMIT, ["a", "b"]]),
    ({"config": "table", "key": "data.eval"}, "data.eval: org/set has several splits; choose train or test"),
    ({"config": "table", "split": "tests"}, "did you mean test?"),
    ({"config": "table", "revision": "v9"}, "data.train.revision: org/set has no revision v9"),
    ({"config": "other"}, "['table', 'nested']"),
    ({}, "['table', 'nested']"),
    ({"path": "org/missing"}, "org/missing is not a file or folder, and the hub does not serve it"),
]


def test_a_split_is_chosen_pinned_and_read_as_it_is(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}  # these go to other hosts
        command = [sys.executable, "-c", CLIENT, json.dumps([options for options, _ in CASES])]
        done = subprocess.run(command, env=env, cwd=Path(__file__).parents[3], capture_output=True, timeout=120)
        server.shutdown()
    assert done.returncode == 0, done.stderr.decode()
    for line, (_, expected) in zip(done.stdout.splitlines(), CASES, strict=True):
        assert expected in json.loads(line) if isinstance(expected, str) else json.loads(line) == expected, line
