"""A plan reads the start of remote data, or is told its size."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app import JobError, plan
from raytrain_app.prepare import remote_rows
from raytrain_app.storage.location import Location, node_cache
from tests.data.readers import test_hub
from tests.support.commands import write_job

_RANDOM = random.Random(0)
ROWS = [
    {"prompt": f'the "sky"\n{_RANDOM.getrandbits(40):012}?', "completion": " red" * _RANDOM.randint(1, 9)}
    for _ in range(3000)
]


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue().encode()


def as_parquet(rows):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), content, row_group_size=500)
    return content.getvalue()


FORMATS = {
    "rows.jsonl": as_lines,
    "rows.json": lambda rows: json.dumps(rows, indent=1).encode(),
    "rows.jsonl.gz": lambda rows: gzip.compress(as_lines(rows)),
    "rows.csv": as_csv,
    "rows.parquet": as_parquet,
}


@pytest.fixture
def job(job_for, monkeypatch):
    monkeypatch.setattr(remote_rows, "_MOST_BYTES", 20_000)
    job = job_for("llama", rows=ROWS)
    job["train"]["batch_size"] = 10
    return job


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize("name", FORMATS)
def test_the_start_of_a_file_in_object_storage_gives_the_lengths_and_the_steps(job, s3, name):
    Location.of(s3(name)).write_bytes(FORMATS[name](ROWS))
    found = plan(job | {"data": {"train": s3(name)}}, device="H100")
    assert found.steps == pytest.approx(300, rel=0.1) and found.seconds
    assert found.notes[-1] == "The number of steps is an estimate." and "Lengths are from" in found.notes[-2]
    assert int(found.notes[-2].split()[3]) < len(ROWS) / 4 and not list(node_cache().glob(f"*/{name}"))


@pytest.mark.release
@pytest.mark.parametrize(
    ("files", "rows", "options", "steps"),
    [(3, 1000, {"split": "train[:50%]"}, 150), (3, 1000, {"limit": 2000}, 200), (2, 50, {"split": "train[20:]"}, 8)],
)
def test_a_folders_other_files_and_a_selection_count(job, s3, files, rows, options, steps):
    for number in range(files):
        Location.of(s3(f"set/train-{number}.jsonl")).write_bytes(as_lines(ROWS[number * rows :][:rows]))
    found = plan(job | {"data": {"train": {"path": s3("set"), **options}}}, device="H100")
    assert found.steps == pytest.approx(steps, rel=0.06)


def test_data_that_is_out_of_reach_can_be_described(job, s3):
    remote = job | {"data": {"train": s3("absent.jsonl")}}
    unknown = plan(remote, device="H100")
    assert unknown.steps is None and "give --rows and --tokens" in unknown.notes[0]
    told = plan(remote, ["train.epochs=2"], device="H100", rows=95, tokens=40)
    rows = [{"input_ids": [5 + number] * 40} for number in range(95)]
    Location.of(s3("rows.jsonl")).write_bytes(as_lines(rows))
    read = plan(job | {"data": {"train": s3("rows.jsonl")}}, ["train.epochs=2"], device="H100")
    assert (told.steps, told.notes) == (read.steps, []) == (20, [])
    assert told.memory_bytes["activations"] == pytest.approx(read.memory_bytes["activations"], rel=0.05)
    with pytest.raises(JobError, match="--tokens: 0 is not a count"):
        plan(remote, tokens=0)


@pytest.mark.release
def test_the_command_reads_a_data_set_on_the_hub(job, tmp_path):
    file = write_job(tmp_path / "job.yaml", job | {"data": {"train": {"path": "org/set", "config": "table"}}})
    with test_hub.served(tmp_path / "hub") as hub:
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hub")}
        env |= {"HF_HUB_OFFLINE": "0", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "raytrain_app", "plan", file, "--json", "--rows", "50"]
        found = json.loads(subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE).stdout)
    assert (found["steps"], found["notes"]) == (5, [])
    assert any(path.endswith("train.csv") for path in hub.asked)
