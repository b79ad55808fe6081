"""The limits on what is not a data file's own text: repeats, a row's images, piped prompts and files parsed whole."""

import io
import json

import pytest

from raytrain_app import JobError, load_job
from raytrain_app.cli.inference import _tools_in
from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data import readers as sources
from raytrain_app.data import rows
from raytrain_app.data.batching import sampler
from raytrain_app.data.formats.forms import forms_by_source
from raytrain_app.data.images import fetching, references
from raytrain_app.data.readers.standard_input import piped_lines
from raytrain_app.data.rows import BadRow
from raytrain_app.model.load.files import find_files, folder
from raytrain_app.storage import small_files
from tests.data.readers.reading import FORMS, opened, read, saved


def job_with(train):
    return load_job({"model": {"path": "-"}, "data": {"train": train}})


def test_repeats_that_add_too_many_rows_are_refused_and_plain_rows_are_not():
    with pytest.raises(JobError, match="repeat may add 100,000,000 rows to an epoch at most"):
        sampler.sampler_for(job_with({"path": "a", "repeat": 1000}), [1_000_000])
    assert sampler.sampler_for(job_with("a"), [10**9]).steps_per_epoch


def test_a_local_sources_repeats_are_checked_before_it_is_tokenised_and_by_its_selected_rows(tmp_path, monkeypatch):
    for module in (sampler, sources):
        monkeypatch.setattr(module, "MAX_REPEATED_ROWS", 200 * 999)
    path = str(saved(tmp_path / "a.jsonl", '{"text": "a"}\n' * 201))
    with pytest.raises(JobError, match="repeat may add 199,800 rows"):
        sources.check_first_rows("data.train", SourceSection(path=path, repeat=1000), FORMS)
    sources.check_first_rows("data.train", SourceSection(path=path, repeat=1000, split="[1:]"), FORMS)


def test_a_rows_images_count_each_time_that_they_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "MAX_ROW_BYTES", 4 << 20)
    saved(tmp_path / "a.png", bytes(1 << 20))
    path = saved(tmp_path / "a.jsonl", "\n".join(json.dumps({"images": ["a.png"] * times}) for times in (4, 5)))
    job, data = job_with(str(path)), opened(path)
    ((_, forms),) = forms_by_source(job.data, "data.train", job.data.train)
    within, past = fetching.with_images(data, data.rows(), forms, references.COLUMNS)
    assert len(fetching.content_of(within.columns, "a.png")[0]) == 1 << 20
    with pytest.raises(BadRow, match="image files may add up to 4 MiB at most"):
        fetching.content_of(past.columns, "a.png")


def test_a_piped_line_has_the_limit_of_a_row(monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 1 << 20)
    monkeypatch.setattr("sys.stdin", io.StringIO(" one \n\n" + "x" * (2 << 20)))
    lines = piped_lines()
    assert next(lines) == "one"
    with pytest.raises(JobError, match="stdin, line 3: a row may be 1 MiB at most"):
        next(lines)


def test_a_file_that_is_parsed_whole_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(small_files, "MAX_BYTES", 1 << 20)
    monkeypatch.setattr(folder, "MAX_JSON_BYTES", 1 << 20)
    long = "{}" + " " * (1 << 20)
    with pytest.raises(JobError, match=r"tools\.json: this file may be 1 MiB at most"):
        _tools_in(saved(tmp_path / "tools.json", long))
    saved(tmp_path / "set/dataset_info.json", "{}")
    with pytest.raises(JobError, match=r"state\.json: this file may be 1 MiB at most"):
        read(saved(tmp_path / "set/state.json", long).parent)
    with pytest.raises(JobError, match=r"config\.json in .* is past the limit of 1 MiB"):
        find_files("model.path", str(saved(tmp_path / "model/config.json", long).parent))
