"""Files, folders, globs and lists, on a disk and in object storage."""

import bz2
import io
import json
import zipfile

import pytest

from raytrain_app import JobError
from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data.readers import open_sources
from raytrain_app.storage.location import Location
from tests.data.readers.reading import FORMS, opened, read, saved


def write(at, *names):
    for name in names:
        Location.of(at(name)).write_bytes(json.dumps({"text": name}).encode())


def texts(path, **options):
    return [row["text"] for row in read(path, **options)]


def test_a_folder_or_glob_gives_its_data_files_in_order(at):
    write(at, "d/b.jsonl", "d/a/z.json", "d/.a.jsonl", "d/.git/a.json", "d/README.md", "d/LICENSE", "d/plot.png")
    assert texts(at("d")) == texts(at("d/**/*.json*")) == ["d/a/z.json", "d/b.jsonl"]
    assert texts(at("d/b.jsonl")) == texts(at("*/*.jsonl")) == ["d/b.jsonl"]
    assert "3 files passed over (LICENSE, README.md, plot.png)" in opened(at("d")).notes[0]
    with pytest.raises(JobError, match=r"No such file.* did you mean .*/d/b\.jsonl\?$"):
        read(at("d/b.jsnl"))
    with pytest.raises(JobError, match="No such file"):
        read(at("d/*.parquet"))


def test_splits_in_one_folder_are_never_mixed(at):
    write(at, "d/train-0.jsonl", "d/train-1.jsonl", "d/devset.jsonl", "d/test/a.jsonl")
    with pytest.raises(JobError, match=r"holds both train-0\.jsonl and test/a\.jsonl.* split: train"):
        read(at("d"))
    assert texts(at("d"), split="train") == ["d/train-0.jsonl", "d/train-1.jsonl"]
    assert texts(at("d"), split="validation") == ["d/devset.jsonl"]
    assert "different splits" in opened(at("d/*.jsonl")).notes[0]


def test_formats_in_one_folder_are_never_mixed(tmp_path):
    saved(tmp_path / "a.csv", "text\nrow\n")
    saved(tmp_path / "notes.txt", "About the rows.")
    with pytest.raises(JobError, match="several formats"):
        read(tmp_path)
    assert texts(tmp_path, format="csv") == ["row"]


def test_a_list_is_read_in_order_and_pinned_in_its_own_shape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.csv").symlink_to(saved(tmp_path / "blob", "text\nb\n"))
    saved(tmp_path / "a", "a")
    data = open_sources("data.train", ["b.csv", SourceSection(path="a", format="lines")], FORMS)
    assert [row.columns["text"] for row in data.rows()] == ["b", "a"] and data.size == 8
    assert data.pinned == [str(tmp_path / "b.csv"), SourceSection(path=str(tmp_path / "a"), format="lines")]


def test_the_fingerprint_follows_content_and_settings_but_not_names(at):
    def fingerprint(name, content=b"text\na\n", **options):
        Location.of(at(name)).write_bytes(content)
        return opened(at(name), **options).fingerprint

    assert fingerprint("a.csv") == fingerprint("b/b.csv") == fingerprint("c", format="csv")
    others = [fingerprint("a.csv", b"text\nb\n"), fingerprint("a.txt"), fingerprint("a.csv", columns=["x"])]
    assert len({fingerprint("a.csv"), *others}) == 4


@pytest.mark.parametrize("typo", ["data/trian.jsonl", "dta/train.jsonl", "data/train"])
def test_a_mistyped_path_does_not_go_to_the_hub(tmp_path, monkeypatch, typo):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "data/train.jsonl", "")
    with pytest.raises(JobError, match=r"data\.train: can't read .* did you mean .*/data/train\.jsonl\?"):
        read(typo)


def zipped(name):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(name, "text")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", zipped("[Content_Types].xml"), {}, "Excel"),
        ("a.zip", zipped("a.csv"), {}, "archive; unpack it"),
        ("a.jsonl.bz2", bz2.compress(b"{}"), {}, "compressed"),
        ("a.txt", bytes(range(256)), {}, "is not text"),
        ("a.json", "version https://git-lfs.example/spec/v1\n", {}, "git lfs pull"),
        ("a.dat", "words", {}, "can't tell the format"),
        ("a.csv", "text", {"split": "test"}, "data.train.split: does not apply"),
        ("a.json", "{}", {"delimiter": ";"}, "data.train.delimiter: does not apply"),
        ("a.csv", "text", {"encoding": "hex"}, "'hex' is not an encoding"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_or_option_that_is_of_no_use_is_refused(tmp_path, name, content, options, message):
    with pytest.raises(JobError, match=message):
        opened(saved(tmp_path / name, content), **options)
