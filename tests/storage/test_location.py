"""A disk, S3 and GCS behave alike."""

import os
import time

import pyarrow as pa
import pytest

from raytrain_app.storage import upload
from raytrain_app.storage.location import Location
from tests.support import storage

FILES = ["a/b/c/deep.txt", "a/b/one +1.txt", "a/two.txt", "ab/three.txt", "top.txt"]


@pytest.fixture
def root(at):
    root = Location.of(at("root"))
    for name in FILES:
        (root / name).write_bytes(name.encode())
    return root


def sizes(folder, recursive=False):
    return {name: info.size if info.is_file else None for name, info in folder.listing(recursive).items()}


def test_a_listing_shows_every_file_and_folder(root):
    assert sizes(root) == {"a": None, "ab": None, "top.txt": 7}
    assert sizes(root / "a") == {"b": None, "two.txt": 9}
    assert sizes(root, True) == dict.fromkeys(["a", "a/b", "a/b/c", "ab"]) | {name: len(name) for name in FILES}
    assert sizes(root / "missing") == sizes(root / "missing", True) == {}
    assert (root / "a/b").is_dir() and not (root / "top.txt").is_dir() and not (root / "top").exists()


def test_files_are_read_replaced_and_deleted(root):
    assert (root / "a/b/one +1.txt").read_with(lambda file: file.read_at(3, 4)) == b"one"
    (root / "top.txt").write_bytes(b"")
    assert (root / "top.txt").read_bytes() == b""
    with pytest.raises(FileNotFoundError):
        (root / "missing").read_bytes()
    for name in ("a", "top.txt", "missing"):
        (root / name).delete()
    assert sizes(root, True) == {"ab": None, "ab/three.txt": 12}


def test_a_file_is_within_its_folders_only(root):
    file = Location.of(str(root / "a/two.txt").replace("/a/two", "/a//two").replace("gs://", "gcs://"))
    assert file.is_within([root / "ab", root / "a"]) and file.is_within([root / "a/two.txt"])
    assert not (root / "ab/three.txt").is_within([root / "a", root / "missing", Location.of("/usr")])


def test_a_file_that_is_written_in_several_bursts_is_whole(at, monkeypatch):
    monkeypatch.setattr(upload, "UNSENT_BYTES", 300_000)
    file, content = Location.of(at("file")), os.urandom(1_000_000)
    with file.open_to_write() as stream:
        assert [stream.write(piece) for piece in (content[:10], b"", content[10:])] == [10, 0, 999_990]
    assert file.read_bytes() == content


def test_an_upload_waits_for_a_slow_server(minio_port, tmp_path, monkeypatch):
    monkeypatch.setattr(upload, "UNSENT_BYTES", 10 << 20)
    before, held = pa.total_allocated_bytes(), []

    def slowly(method, path):
        if "partNumber" in path:
            time.sleep(0.2)
            held.append(pa.total_allocated_bytes() - before)
        return False

    with storage.Relay(minio_port) as relay:
        relay.refuses = slowly
        file = Location.of(storage.uri(relay.server_port, f"{tmp_path.name}/file"))
        file.write_bytes(bytes(60 << 20))
        assert file.info().size == 60 << 20
        relay.shutdown()
    assert len(held) == 6 and 10 << 20 <= max(held) <= 30 << 20


@pytest.mark.parametrize(
    ("uri", "path"),
    [
        ("abfs://account.blob.core.windows.net/container/runs", "container/runs/a run"),
        ("abfss://container@account.dfs.core.windows.net/runs", "container/runs/a run"),
        ("abfs://container@account.dfs.core.windows.net", "container/a run"),
    ],
)
def test_an_azure_path_begins_with_its_container(uri, path):
    """Nothing is asked of the account."""
    assert (Location.of(f"{uri}?credential_kind=anonymous") / "a run").opened()[1] == path
