"""A data set on a hub that is served on loopback."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

import pytest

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
    "config.json": b'{"model_type": "llama"}',
    "nested.json": b'{"inner": [{"prompt": "a", "completion": "b"}]}',
}
# The hub's client reads its address once, on import; so it gets a process of its own.
CLIENT = """
import json, sys
from raytrain_app import JobError, RunError
from raytrain_app.storage import hub_retries
from raytrain_app.model.load.files import MODEL_CONFIG, find_files
from tests.data.readers.reading import opened
hub_retries._BACKOFF = lambda state: 0
for line in sys.stdin:
    options = json.loads(line)
    try:
        if "model" in options:
            answer = find_files("model.path", options["model"], MODEL_CONFIG).read_json("config.json")
        else:
            data = opened(**{"path": "org/set", **options})
            answer = [data.pinned.revision, *(list(row.columns.values()) for row in data.rows())]
    except (JobError, RunError) as error:
        answer = f"{type(error).__name__}: {error}"
    print(json.dumps(answer), flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        name = path.rpartition("/")[2]
        entries = [{"type": "file", "path": n, "size": len(b), "oid": sha1(b).hexdigest()} for n, b in FILES.items()]
        self.server.asked.append(path)
        status = self.server.is_busy(path)
        if status:
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            return self.reply(status, b"")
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
    ({"config": "table", "split": "test[-100%:]"}, [COMMIT, ["q", "1.50"]]),
    ({"config": "table", "split": "train[1:]"}, [COMMIT]),
    ({"config": "nested", "key": "data.eval"}, [COMMIT, ["a", "b"]]),
    ({"config": "table", "key": "data.eval"}, "data.eval: org/set has several splits; choose train or test"),
    ({"config": "table", "split": "tests"}, "did you mean test?"),
    ({"config": "table", "revision": "v9"}, "data.train.revision: org/set has no revision v9"),
    ({"config": "other"}, "['table', 'nested']"),
    ({}, "['table', 'nested']"),
    ({"path": "org/missing"}, "org/missing is not a file or folder, and the hub does not serve it"),
]


@contextmanager
def served(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.is_busy, server.cache = [], lambda path: None, folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(folder)}
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}  # these go to other hosts
        options = {"env": env | {"XDG_CACHE_HOME": str(folder)}, "cwd": Path(__file__).parents[3], "text": True}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", CLIENT], **pipes, **options) as client:

            def read(**options):
                print(json.dumps(options), file=client.stdin, flush=True)
                return json.loads(client.stdout.readline())

            server.read = read
            yield server
        server.shutdown()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with served(tmp_path_factory.mktemp("hub")) as server:
        yield server


def test_a_busy_hub_is_asked_again_and_named_if_it_stays_busy(hub, monkeypatch):
    for status, options, expected in ((429, *CASES[0]), (503, {"model": "org/set"}, {"model_type": "llama"})):
        hub.asked.clear()

        def refuse_first_time(path, status=status):
            return status if path.startswith("/api/") and hub.asked.count(path) == 1 else None

        monkeypatch.setattr(hub, "is_busy", refuse_first_time)
        assert hub.read(**options) == expected
    monkeypatch.setattr(hub, "is_busy", lambda path: 429)
    for options in ({"path": "org/other"}, {"model": "org/other"}):
        assert hub.read(**options).startswith("RunError: The hub keeps answering 429 for org/other;")


def test_a_split_is_chosen_pinned_and_read_as_it_is(hub):
    for options, expected in CASES:
        answer = hub.read(**options)
        assert expected in answer if isinstance(expected, str) else answer == expected, answer


def test_a_pinned_data_set_needs_no_hub_unless_its_cache_is_damaged(hub, monkeypatch):
    pinned = [(options | {"revision": COMMIT}, expected) for options, expected in CASES[:3]]
    for options, _ in CASES[:3]:
        hub.read(**options)
    with monkeypatch.context() as patch:
        patch.setattr(hub, "is_busy", lambda path: 503)
        hub.asked.clear()
        assert [hub.read(**options) for options, _ in pinned] == [expected for _, expected in pinned]
        assert hub.asked == []

    (table,) = hub.cache.glob("hub/datasets--org--set/snapshots/*/train.csv")
    table.unlink()
    assert hub.read(**pinned[0][0]) == pinned[0][1] and table.exists()
    for receipt in hub.cache.glob("raytrain/hub/*"):
        receipt.write_text(receipt.read_text()[:20])
    assert hub.read(**pinned[1][0]) == pinned[1][1]
