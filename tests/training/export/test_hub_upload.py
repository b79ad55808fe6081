"""`export.hub`, with the Hub's own client and a stand-in for its server on loopback."""

import json
import threading
from http.server import ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from raytrain_app import JobError, RunError, load_job, train
from raytrain_app.run.ownership import replacing_export
from raytrain_app.storage.location import Location
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from raytrain_app.training.export.hub.repository import MANIFEST
from raytrain_app.training.export.hub.upload import check_access, upload
from tests.support.hub_server import Hub, Repo
from tests.support.jobs import LORA, train_on
from tests.support.storage import contents

JOB = {"model": {"path": "owner/base"}, "data": {"train": "rows.jsonl"}, "export": {"hub": "me/tuned"}}
CARD = b"Fine-tuned with raytrain."
FIRST = {"README.md": CARD + b" 1", "config.json": b"{}", "model-00001-of-00001.safetensors": b"first"}
SECOND = {"README.md": CARD + b" 2", "config.json": b"{}", "model.safetensors": b"second"}
THEIRS = {"model_v1.safetensors": b"theirs", "adapter_notes.md": b"notes", "LICENSE": b"kept"}
BY_THE_CLIENT = "Upload folder using huggingface_hub"


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.takes_commits, server.meanwhile = {}, True, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        downloads = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", downloads)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_writer")
        yield server
        server.shutdown()


@pytest.fixture
def repo(hub):
    return hub.repos.setdefault("me/tuned", Repo())


@pytest.fixture
def send(tmp_path):
    """Returns a function that writes these files as an export, uploads it, and returns the notices."""

    def send(files, users_own=()):
        export, notices = Location.of(tmp_path / "model"), []
        with replacing_export(export) as folder:
            for name, content in files.items():
                (folder / name).write_bytes(content)
        for name in users_own:
            (export / name).write_bytes(b"private")
        upload(load_job(JOB).export, [export], notices.append)
        return str(notices)

    return send


def uploaded(repo):
    return {path: content for path, content in repo.files.items() if path != MANIFEST}


def on_disk(folder, prefix=""):
    return {f"{prefix}{file.name}": file.read_bytes() for file in folder.iterdir()}


def test_a_finished_run_is_uploaded_privately_with_its_card_and_a_failed_upload_can_be_repeated(hub, job_for):
    job = job_for("llama")
    run = train_on(1, job, LORA).folder
    hub.takes_commits = False
    with pytest.raises(RunError, match=r"upload to me/tuned failed .* run the same command to upload it again"):
        train(job, [LORA, "export.hub=me/tuned"])
    hub.takes_commits = True
    train(job, [LORA, "export.hub=me/tuned"])
    local, files = on_disk(run / "model") | on_disk(run / "adapter", "adapter/"), uploaded(hub.repos["me/tuned"])
    assert hub.repos["me/tuned"].private and files.keys() == local.keys() and CARD in files["README.md"]
    assert [path for path in files if files[path] != local[path]] == ["adapter/adapter_config.json"]
    settings, sent = (json.loads(each["adapter/adapter_config.json"]) for each in (local, files))
    assert sent == settings | {"base_model_name_or_path": None}
    for place in (settings["base_model_name_or_path"], str(run.parent)):
        assert place.encode() not in b"".join(files.values())
    assert b"hf_writer" not in b"".join(contents(run).values())

    public = ["export.hub=me/open", "export.private=false", "export.merge=false"]
    export_checkpoint(str(run), public, None, None, print)
    assert not hub.repos["me/open"].private
    assert uploaded(hub.repos["me/open"]).keys() == on_disk(run / "exports/step-1/adapter").keys()


def test_only_the_exports_own_files_and_named_code_are_uploaded(repo, send):
    own = SECOND | {"config.json": b'{"auto_map": {"AutoConfig": "own.Config"}}', "own.py": b""}
    send(own | {"train.py": b"private"}, users_own=[".env", "notes.json"])
    assert uploaded(repo) == own


def test_no_folder_or_bucket_is_named_in_the_uploaded_settings(repo, send):
    kept = {"id2label": {"0": "/Arts/Music"}, "sep_token": "/sep", "tower": "owner/tower", "paper": "https://a.test/b"}
    places = {"_name_or_path": "clients/acme", "vocab_file": "/home/me/vocab.txt", "cache": "gs://bucket/cache"}
    adapter = b'{"base_model_name_or_path": "owner/base"}'
    config = json.dumps(kept | places | {"text_config": places}).encode()
    send(SECOND | {"config.json": config, "adapter_config.json": adapter})
    assert json.loads(repo.files["config.json"]) == kept | {"text_config": {}}
    assert repo.files["adapter_config.json"] == adapter


def test_only_the_earlier_upload_is_replaced(repo, send):
    repo.commit(THEIRS)
    send(FIRST)
    check_access(load_job(JOB))
    send(SECOND)
    assert uploaded(repo) == THEIRS | SECOND


@pytest.mark.parametrize("is_edit", [False, True])
def test_a_card_that_someone_wrote_is_kept(repo, send, is_edit):
    if is_edit:
        send(FIRST)
    card = {"README.md": CARD + b" And my own words."}
    repo.commit(card)
    for files in (FIRST, SECOND):
        assert "README.md in me/tuned is not raytrain's" in send(files)
    assert uploaded(repo) == SECOND | card


@pytest.mark.parametrize("path", ["config.json", "model-00001-of-00001.safetensors", "adapter_config.json", MANIFEST])
def test_a_model_file_of_someone_elses_is_refused_before_training_and_at_the_upload(repo, send, path):
    send(FIRST)
    repo.commit({path: b"their"})
    before = repo.head
    for attempt in (lambda: check_access(load_job(JOB)), lambda: send(SECOND)):
        with pytest.raises(JobError, match=rf"raytrain did not upload.*{path}"):
            attempt()
    assert repo.head == before


def test_what_is_committed_during_the_upload_is_not_lost(hub, repo, send):
    hub.meanwhile.append(THEIRS)
    send(FIRST)
    hub.meanwhile.append({"model.safetensors": b"theirs"})
    with pytest.raises(JobError, match=r"model\.safetensors"):
        send(SECOND)
    assert uploaded(repo) == THEIRS | FIRST | {"model.safetensors": b"theirs"}


def test_an_upload_without_a_manifest_is_replaced(repo, send):
    repo.commit(FIRST | {"README.md": CARD, "tokenizer.json": b"{}"}, BY_THE_CLIENT)
    repo.commit(FIRST, BY_THE_CLIENT)
    repo.commit(THEIRS, BY_THE_CLIENT)
    check_access(load_job(JOB))
    send(SECOND)
    assert uploaded(repo) == THEIRS | SECOND


@pytest.mark.parametrize("title", [BY_THE_CLIENT, "Edit"])
def test_weights_that_were_put_over_an_upload_without_a_manifest_are_refused(repo, title):
    repo.commit(FIRST, BY_THE_CLIENT)
    repo.commit({"model-00001-of-00001.safetensors": b"theirs"}, title)
    with pytest.raises(JobError, match="has 1 model file that raytrain did not upload"):
        check_access(load_job(JOB))


@pytest.mark.parametrize("override", ["model.path=Me/Tuned", "objective={kind: dpo, reference: me/tuned}"])
def test_a_repository_that_the_job_reads_is_refused(repo, override):
    with pytest.raises(JobError, match=r"me/tuned is this job's (model\.path|objective\.reference)"):
        check_access(load_job(JOB, [override]))


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("hf_reader", "me/new", "can't write to me/new"),
        ("hf_reader", "me/private", "can't write to me/private"),
        ("hf_writer", "me/public", "me/public is public; .* export.private: false"),
    ],
)
def test_access_is_checked_before_training(hub, job_for, tmp_path, monkeypatch, token, name, message):
    hub.repos |= {f"me/{kind}": Repo(kind == "private") for kind in ("public", "private")}
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(JobError, match=message):
        train(job_for("llama"), [f"export.hub={name}"])
    assert not (tmp_path / "runs/run").exists()
