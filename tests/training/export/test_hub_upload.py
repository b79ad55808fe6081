"""`export.hub`, with the Hub's own client and a stand-in for its server on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from raytrain_app import JobError, RunError, train
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.jobs import LORA, train_on
from tests.support.storage import contents

COMMIT = "c0ffee" * 6 + "abcd"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        name = "/".join(path.split("/")[3:5])
        if path == "/api/validate-yaml":
            return self.reply(200, {})
        if self.headers["Authorization"] != "Bearer hf_writer" and (self.command == "POST" or "auth-check" in path):
            return self.reply(403, {"error": "no write access"})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name, is_private = f"{asked['organization']}/{asked['name']}", asked.get("visibility") == "private"
            status = 409 if name in server.repos else 200
            server.repos.setdefault(name, {"private": asked.get("private", is_private), "files": {}})
            return self.reply(status, {"url": f"{constants.ENDPOINT}/{name}"})
        if name not in server.repos:
            return self.reply(404, {}, **{"X-Error-Code": "RepoNotFound"})
        files = server.repos[name]["files"]
        if "/preupload/" in path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [{"path": each["path"], **how} for each in json.loads(body)["files"]]})
        if "/commit/" in path and not server.takes_commits:
            return self.reply(400, {"error": "out of quota"})
        if "/commit/" in path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            return self.reply(200, {"commitUrl": f"{constants.ENDPOINT}/{name}/commit/{COMMIT}", "commitOid": COMMIT})
        if "/tree/" in path:
            return self.reply(200, [{"type": "file", "path": file, "size": 1, "oid": COMMIT} for file in files])
        return self.reply(200, {"id": name, "sha": COMMIT, "private": server.repos[name]["private"]})

    do_GET = do_POST

    def reply(self, status, value, **headers):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {**headers, "Content-Length": len(body), "Content-Type": "application/json"}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.takes_commits = {}, True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_writer")
        yield server
        server.shutdown()


def on_disk(folder, prefix=""):
    return {f"{prefix}{file.name}": file.read_bytes() for file in folder.iterdir()}


def test_a_finished_run_is_uploaded_privately_with_its_card_and_a_failed_upload_can_be_repeated(hub, job_for):
    job = job_for("llama")
    run = train_on(1, job, LORA).folder
    hub.takes_commits = False
    with pytest.raises(RunError, match=r"upload to me/tuned failed .* run the same command to upload it again"):
        train(job, [LORA, "export.hub=me/tuned"])
    hub.takes_commits = True
    hub.repos["me/tuned"]["files"] = {"model-00001-of-00002.safetensors": b"stale", "LICENSE": b"kept"}
    train(job, [LORA, "export.hub=me/tuned"])
    files = on_disk(run / "model") | on_disk(run / "adapter", "adapter/") | {"LICENSE": b"kept"}
    assert hub.repos == {"me/tuned": {"private": True, "files": files}} and b"raytrain" in files["README.md"]
    assert b"hf_writer" not in b"".join(contents(run).values())

    public = ["export.hub=me/open", "export.private=false", "export.merge=false"]
    export_checkpoint(str(run), public, None, None, print)
    assert hub.repos["me/open"] == {"private": False, "files": on_disk(run / "exports/step-1/adapter")}


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("hf_reader", "me/new", "can't write to me/new"),
        ("hf_reader", "me/private", "can't write to me/private"),
        ("hf_writer", "me/public", "me/public is public; .* export.private: false"),
    ],
)
def test_access_is_checked_before_training(hub, job_for, tmp_path, monkeypatch, token, name, message):
    hub.repos |= {f"me/{kind}": {"private": kind == "private", "files": {}} for kind in ("public", "private")}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(JobError, match=message):
        train(job_for("llama"), [f"export.hub={name}"])
    assert not (tmp_path / "runs/run").exists()
