"""Several sources in one job, each with its own templates, share and rows."""

import json
from collections import Counter

import pytest

from raytrain_app import JobError, api, load_job, plan
from raytrain_app.data.batching.sampler import Mixture, sampler_for
from tests.data.readers.reading import read
from tests.support import reference
from tests.support.encoding import everything
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import spec_of, train_on, write_rows
from tests.support.templates import assistant, user

datasets = pytest.importorskip("datasets")  # a GPU host without it still collects this file

CHATS = [{"messages": [user(f"chat {number}"), assistant("red " * (number + 1))]} for number in range(3)]
SUMS = {"prompt": "{q} =", "completion": "{a}"}


@pytest.fixture
def files(tmp_path):
    (tmp_path / "sums.csv").write_text("q,a\n" + "".join(f"{number}+1,{number + 1}\n" for number in range(20)))
    return write_rows(tmp_path / "chats.jsonl", CHATS), str(tmp_path / "sums.csv")


@pytest.fixture
def mixed(job_for, files):
    job = job_for("llama")
    sums = {"path": files[1], **SUMS, "system": "add", "limit": 8, "repeat": 0.25, "name": "sums"}
    job["data"] = {"train": [{"path": files[0], "repeat": 3}, sums]}
    job["train"]["batch_size"] = 4
    return job


def test_an_epoch_has_each_source_as_often_as_asked_and_a_new_sample_of_a_fraction():
    sampler = Mixture(((3, 3.0), (0, 2.0), (40, 0.25), (4, 1.5)), 5, True, 7)
    epochs = [Counter(row for step in range(1, 6) for row in sampler.rows(5 * epoch + step)) for epoch in range(3)]
    assert sampler.steps_per_epoch == 5
    for seen in epochs:
        assert [seen[row] for row in range(3)] == [3] * 3 and sorted(seen[row] for row in range(43, 47)) == [1, 1, 2, 2]
        assert sorted(seen[row] for row in range(3, 43)) == [0] * 30 + [1] * 10
    assert len({frozenset(seen) for seen in epochs}) == 3
    assert Mixture(((2, 2.0), (2, 1.0)), 9, False, 0).rows(1) == [0, 1, 0, 1, 2, 3]


def test_the_preview_and_the_plan_count_what_an_epoch_trains_on(mixed):
    shown, spec = api.preview(mixed), spec_of(mixed)
    epoch = spec.train.take_rows(sampler_for(spec.job, spec.train.rows_by_source()).epoch(0))
    assert (shown["examples"], shown["tokens"]) == (11, sum(example.tokens for example in epoch))
    assert [(each["name"], each["rows"], each["examples"]) for each in shown["sources"]] == [
        (None, 3, 9),
        ("sums", 8, 2),
    ]
    chats, sums = (each["samples"][0]["text"] for each in shown["sources"])
    assert "chat 0" in chats and "add" not in chats and "system\nadd" in sums and "+1 =" in sums
    assert spec.job.train.steps == 3 == plan(mixed).steps


@pytest.mark.slow
def test_a_mixture_resumes_on_other_workers_but_not_with_other_shares(mixed):
    unbroken = train_on(1, mixed, "name=unbroken", "train.epochs=2")
    assert len(train_on(2, mixed, "train.epochs=2", task=StopAfter(2)).lines) == 2
    changed = json.loads(json.dumps(mixed))
    changed["data"]["train"][0]["repeat"] = 3.1
    with pytest.raises(JobError, match=r"data\.train\.repeat: was '3 rows x 3\.0, 8 rows x 0\.25'"):
        train_on(1, changed, "train.epochs=2")
    resumed = train_on(4, mixed, "train.epochs=2")
    assert len(resumed.lines) == 6 and resumed.losses == pytest.approx(unbroken.losses, rel=1e-5)
    assert reference.distance(weights_of(resumed.folder), weights_of(unbroken.folder)) < 1e-4
    assert load_job(resumed.folder / "job.yaml").data.train[1].limit == 8


def test_following_each_errors_advice_never_loses_a_source(job_for, files):
    job = job_for("llama") | {"data": {"train": list(files)}}
    with pytest.raises(JobError, match=r"sums\.csv, line 2: .* templates in data\.train\[1\], as in \{path"):
        spec_of(job)
    job["data"] |= SUMS
    with pytest.raises(JobError, match=r"chats\.jsonl, line 1: .* move them into the sources .*\}\.$"):
        spec_of(job)
    with pytest.raises(JobError, match=r"data\.train\[0\] \(.*chats\.jsonl\): every row is bad\. .* move them into"):
        spec_of(job, "data.bad_rows=skip")
    job["data"]["train"][0] = {"path": files[0], "messages": "messages"}
    assert spec_of(job).train.rows_by_source() == (3, 20)


@pytest.mark.slow
def test_named_eval_sources_are_also_reported_alone(job_for, files):
    job = job_for("llama", rows=CHATS) | {"eval": {"metrics": ["exact_match"], "max_new_tokens": 12}}
    job["data"]["eval"] = [{"path": files[0], "name": "chats"}, {"path": files[1], **SUMS, "limit": 5, "name": "sums"}]
    run = train_on(2, job, "train.steps=40", "train.learning_rate=1e-2")
    rows = [
        {"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()}
        for e in everything(spec_of(job, "name=x").eval)
    ]
    model = reference.load(run.folder / "model")
    for name, part in (("", rows), ("chats_", rows[:3]), ("sums_", rows[3:])):
        assert run.metrics[f"eval_{name}loss"] == pytest.approx(reference.loss(model, part).item(), rel=1e-4)
    assert [run.metrics[f"eval_{name}exact_match"] for name in ("", "chats_", "sums_")] == [37.5, 100, 0]


def test_a_list_in_a_cell_can_be_several_references(job_for):
    job = job_for("llama", rows=[{"q": "sky?", "a": ["blue", "azure"]}, {"q": "sea?", "a": ["green"]}])
    job["data"] |= {"eval": job["data"]["train"], "prompt": "{q}", "completion": "{a[0]}"}
    for column in ("a", "{a}"):
        examples = everything(spec_of(job, f"data.references={column}").eval)
        assert [example.references for example in examples] == [["blue", "azure"], ["green"]]


@pytest.mark.parametrize("part", [":10%", "25%:75%", "-15%:", "3:7", "-4:", ":-30", "50%:50%", ":1_000", "5:50%"])
def test_a_slice_takes_the_rows_that_datasets_takes(tmp_path, part):
    (tmp_path / "set").mkdir()
    path = write_rows(tmp_path / "set/train.jsonl", [{"text": str(number)} for number in range(37)])
    write_rows(tmp_path / "set/test.jsonl", [{"text": "held out"}])
    (taken,) = (
        datasets.ReadInstruction.from_spec(f"train[{part}]").to_absolute({"train": 37}) if part != "5:50%" else [None]
    )
    expected = [{"text": str(number)} for number in (range(taken.from_, taken.to) if taken else range(5, 18))]
    assert read(tmp_path / "set", split=f"train[{part}]") == expected == read(path, split=f"train[{part}]")
    assert read(path, split=f"[{part}]", limit=2) == expected[:2]


@pytest.mark.parametrize("split", ["train[10]", "train[:101%]", "train[:5]+test[:5]", "train[a:b]"])
def test_a_wrong_slice_is_named(files, split):
    with pytest.raises(JobError, match=r"data\.train\.split: .* is not a slice"):
        read(files[0], split=split)
