"""Models on a hub and in object storage, served on loopback."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha1, sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from pyarrow import fs

from raytrain_app import JobError
from raytrain_app.model.load.files import find_files
from tests.support.commands import raytrain, write_job
from tests.support.jobs import LORA, train_on

COMMIT, TOKEN = "c0ffee" * 6 + "abcd", "hf_" + "s3cret" * 5


@pytest.fixture
def gated_hub(tiny, tmp_path):
    """A hub with one model, whose weights need a token. Yields its clients' environment, and what was downloaded."""
    files = {path.name: path.read_bytes() for path in Path(tiny("llama")).iterdir()}
    files |= {"additional_chat_templates/rag.jinja": b"{{ documents }}", "original/tokenizer.model": b"unwanted"}
    downloads = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("?")[0].partition("/resolve/")[2].partition("/")[2]
            if "/tree/" in self.path:
                listing = [
                    {"type": "file", "path": n, "size": len(b), "oid": sha1(b).hexdigest()} for n, b in files.items()
                ]
                return self.reply(200, json.dumps(listing).encode())
            if self.path.startswith("/api/models/org/gated"):
                info = {"id": "org/gated", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
                return self.reply(200, json.dumps(info).encode())
            if name not in files:
                return self.reply(404, b"", **{"X-Error-Code": "EntryNotFound"})
            if name.endswith(".safetensors") and self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.reply(401, b"", **{"X-Error-Code": "GatedRepo"})
            if self.command == "GET":
                downloads.append(name)
            return self.reply(200, files[name], ETag=sha256(files[name]).hexdigest(), **{"X-Repo-Commit": COMMIT})

        do_HEAD = do_GET

        def reply(self, status, body, **headers):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        yield (
            env | {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")},
            downloads,
        )
        server.shutdown()


@pytest.mark.release
def test_a_gated_model_is_refused_before_ray_starts_and_downloaded_once_with_a_token(gated_hub, job_for, tmp_path):
    env, downloads = gated_hub
    job = write_job(tmp_path / "job.yaml", job_for("llama"))
    settings = ["model.path=org/gated", LORA, "parallel.workers=2"]
    refused = raytrain("train", job, *settings, env=env)
    assert refused.returncode == 2 and "org/gated is gated" in refused.stderr and "HF_TOKEN" in refused.stderr
    assert not (tmp_path / "runs").exists()

    done = raytrain("train", job, *settings, env=env | {"HF_TOKEN": TOKEN})
    assert done.returncode == 0, done.stderr
    assert downloads.count("model.safetensors") == 1
    folder = tmp_path / "runs/job"
    assert (folder / "model/additional_chat_templates/rag.jinja").read_text() == "{{ documents }}"
    assert "original/tokenizer.model" not in downloads
    adapter = json.loads((folder / "adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/gated", COMMIT)
    assert yaml.safe_load((folder / "job.yaml").read_text())["model"]["revision"] == COMMIT
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert TOKEN.encode() not in written + (done.stdout + done.stderr).encode()


def test_a_uri_is_copied_once_and_again_when_it_changes(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    remote = shutil.copytree(tiny("llama"), tmp_path / "remote")
    files = find_files("model.path", remote.as_uri())
    assert files.fingerprint == find_files("model.path", str(remote)).fingerprint
    with ThreadPoolExecutor(4) as pool:
        copies = set(pool.map(lambda _: (path := files.weight_paths()[0], path.stat().st_ino), range(4)))
    assert len(copies) == 1 and copies.pop()[0].read_bytes() == (remote / "model.safetensors").read_bytes()

    (remote / "chat_template.jinja").write_text("changed")
    assert (find_files("model.path", remote.as_uri()).folder() / "chat_template.jinja").read_text() == "changed"


def test_a_folder_without_safetensors_says_what_to_do(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(JobError, match=r"has no model\.safetensors; save the weights there whole, as safetensors"):
        find_files("model.path", str(folder))


@pytest.mark.slow
def test_a_run_starts_from_a_base_and_an_earlier_run_in_object_storage(s3, job_for, tmp_path):
    def uploaded(folder, name):
        filesystem, path = fs.FileSystem.from_uri(s3(name))
        fs.copy_files(str(folder), path, destination_filesystem=filesystem)
        return s3(name)

    job = job_for("llama")
    job["data"]["eval"] = job["data"]["train"]
    job["model"]["path"] = uploaded(job["model"]["path"], "base")
    first = train_on(2, job, LORA, "name=first").metrics
    second = train_on(
        2, job, LORA, "name=second", f"model.init_from={uploaded(tmp_path / 'runs/first', 'first')}"
    ).metrics
    assert first["eval_loss"] < first["initial_eval_loss"] - 1e-3
    assert second["initial_eval_loss"] == pytest.approx(first["eval_loss"], rel=1e-5)
