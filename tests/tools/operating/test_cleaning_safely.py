"""`clean` deletes a checkpoint only behind a verified export, and nothing that a running command needs."""

import json
import os
import shutil
from pathlib import Path

import pytest

from raytrain_app import JobError
from raytrain_app.data.cache.files import FOLDER as TOKENS
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.run.leases import Lease
from raytrain_app.storage.location import Location
from raytrain_app.tools.operating import cleaning, listing
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from tests.support.faults import kept_steps
from tests.support.jobs import train_on


def clean(place, events=None):
    report = (events if events is not None else []).append
    return cleaning.delete(cleaning.find_leftovers(str(place), report), report)


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model: os.truncate(model / "model.safetensors", 1000), "model/model.safetensors has changed"),
        (lambda model: flip_last_byte(model / "model.safetensors"), "model/model.safetensors has changed"),
        (lambda model: (model / "tokenizer.json").unlink(), "model/tokenizer.json is missing"),
    ],
)
def test_the_checkpoint_behind_a_damaged_export_stays_until_there_is_a_whole_one(job_for, damage, cause):
    folder, events = train_on(1, job_for("llama"), "train.steps=2", "checkpoint.every=1").folder, []
    found_before = cleaning.find_leftovers(str(folder), print)
    damage(folder / "model")
    assert cleaning.delete(found_before, print) == 0
    clean(folder, events)
    assert kept_steps(folder) == [2] and cause in events[0].text
    export_checkpoint(str(folder), ["export.dtype=bf16"], None, None, print)  # which is no stand-in for model/
    clean(folder)
    assert kept_steps(folder) == [2] and "move model/ elsewhere" in events[0].text
    (folder / "model").rename(folder / "damaged")
    assert export_checkpoint(str(folder), [], None, None, print)["model"] == str(folder / "model")
    clean(folder)
    assert kept_steps(folder) == []


def test_an_export_of_format_1_keeps_its_checkpoint_since_it_was_rounded_to_nearest(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[2] / "stored/format-1-tokenisation-2", tmp_path / "runs")
    clean(stored / "classifier")
    assert kept_steps(stored / "classifier") == [4]
    export_checkpoint(str(stored / "classifier"), [f"model.path={stored / 'base'}"], None, None, print)
    clean(stored / "classifier")
    assert kept_steps(stored / "classifier") == []


def test_what_a_running_command_holds_is_left(job_for):
    folder = train_on(1, job_for("llama")).folder
    storage = Location.of(folder.parent)
    leftovers = cleaning.find_leftovers(str(storage), print)
    assert {each.location.parent.name for each in leftovers} == {"checkpoints", TOKENS}
    with Lease(storage, "train") as tokenising, Lease(storage, "export") as exporting:
        tokenising.hold([storage / TOKENS])
        exporting.hold([storage / "run/checkpoints"])
        assert cleaning.delete(leftovers, print) == 0
    assert cleaning.delete(leftovers, print) == sum(each.size for each in leftovers)


def test_a_run_with_neither_checkpoint_nor_export_gets_advice_that_works(job_for):
    job = job_for("llama")
    folder = train_on(1, job).folder
    clean(folder)
    shutil.rmtree(folder / "model")
    for command in (
        lambda: FinishedRun.open(str(folder)),
        lambda: export_checkpoint(str(folder), [], None, None, print),
    ):
        with pytest.raises(JobError, match=r"from a backup, or train the run again with --fresh"):
            command()
    assert (train_on(1, job, fresh=True).folder / "model/model.safetensors").exists()


@pytest.mark.parametrize(
    "edit", [{"seconds": "x"}, {"step": "x"}, {"tokens": None}, {"loss": [1]}, {"seconds": 10**400}]
)
def test_an_edited_line_of_metrics_hides_no_run(job_for, edit):
    folder = train_on(1, job_for("llama")).folder
    shutil.copytree(folder, folder.with_name("other"))
    line = json.loads((folder / "metrics.jsonl").read_text())
    (folder / "metrics.jsonl").write_text(json.dumps(line | edit) + "\n")
    runs = listing.list_runs(str(folder.parent))
    assert [(run.name, run.state) for run in runs] == [("other", "finished"), ("run", "finished")]
    assert "other" in listing.as_table(runs) and clean(folder.parent)
