"""From arguments to trials: which lists are swept, what the runs are named, and what is refused at once."""

import numpy as np
import pytest

from raytrain_app import JobError, load_job
from raytrain_app.tools.sweep.arguments import sweep_from_arguments
from raytrain_app.tools.sweep.names import trial_name
from raytrain_app.tools.sweep.trials import axes_of, make_sweep
from tests.launch.kubernetes.jobs import AWKWARD
from tests.support.commands import write_job

JOB = {"name": "notes", "model": {"path": "org/model"}, "data": {"train": "train.jsonl", "eval": "eval.jsonl"}}


@pytest.fixture
def sweep_of(tmp_path):
    file = write_job(tmp_path / "job.yaml", JOB)

    def sweep_of(*arguments, concurrent=None, report=lambda _: None):
        return sweep_from_arguments(file, arguments, False, concurrent, report)

    return sweep_of


def names(sweep):
    return [job.name for job in sweep.jobs]


def test_each_combination_is_the_job_that_a_separate_command_would_load(sweep_of):
    sweep = sweep_of("train.learning_rate=[1e-3, 2e-5]", "train.steps=4", "model.lora.rank=[8, 16]")
    assert sweep.jobs == [
        load_job(JOB, [f"train.learning_rate={rate}", "train.steps=4", f"model.lora.rank={rank}", f"name={name}"])
        for rate in (0.001, 2e-05)
        for rank in (8, 16)
        for name in [f"notes-model.lora.rank={rank},train.learning_rate={rate}"]
    ]
    assert sweep.trials[1].values == {"train.learning_rate": 0.001, "model.lora.rank": 16}


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("model.lora=[null, {rank: 8}]", [None, {"rank": 8}]),
        ('data.system=["Be brief, and exact.", no, 007]', ["Be brief, and exact.", "no", "007"]),
        ("data.prompt=[{question}, 'Q: {question}']", ["{question}", "Q: {question}"]),
        ("eval.metrics=[[bleu], [bleu, rouge], []]", [["bleu"], ["bleu", "rouge"], []]),
        ("model.lora.targets=[all-linear, [q_proj]]", ["all-linear", ["q_proj"]]),
        ("parallel.workers=[1, 2]", [1, 2]),
        ("parallel.workers=[[1, 2]]", [[1, 2]]),
        ("data.train=[a.jsonl, s3://bucket/b.jsonl]", ["a.jsonl", "s3://bucket/b.jsonl"]),
        ("data.train=[{path: a.jsonl, limit: 5}, [a, b]]", [{"path": "a.jsonl", "limit": 5}, ["a", "b"]]),
        ("model.config.rope_theta=[10, 20]", [10, 20]),
        ("objective=[sft, {kind: dpo, beta: 0.5}]", ["sft", {"kind": "dpo", "beta": 0.5}]),
    ],
)
def test_a_list_is_swept_if_its_items_can_be_values_of_the_key(sweep_of, argument, values):
    completion = ["data.completion={answer}"] if argument.startswith("data.prompt") else []
    trials = sweep_of(argument, *completion).trials
    assert [trial.values for trial in trials] == [{argument.partition("=")[0]: value} for value in values]


@pytest.mark.parametrize(
    "argument",
    [
        "eval.metrics=[bleu, rouge]",
        "model.lora.targets=[q_proj, v_proj]",
        "train.optimizer.betas=[0.8, 0.9]",
        "sampling.rewards=[exact_match, {function: 'mine:reward'}]",
        "parallel.wrap=[LlamaMLP, LlamaAttention]",
        "report.tags=[]",
        "data.system=[INST] be brief [/INST]",
    ],
)
def test_any_other_list_is_one_value_for_every_trial(sweep_of, argument):
    jobs = sweep_of("seed=[1, 2]", argument).jobs
    assert jobs == [load_job(JOB, [argument, f"seed={seed}", f"name=notes-seed={seed}"]) for seed in (1, 2)]


def test_a_list_that_could_be_meant_either_way_is_pointed_out(sweep_of):
    events = []
    sweep_of("parallel.workers=[1, 2]", "seed=[1, 2]", "data.train=[[a, b]]", report=events.append)
    assert [event.text.partition(". ")[0] for event in events] == ["parallel.workers is swept over 2 values"]


def test_names_depend_on_the_values_and_not_on_their_order_or_spelling(sweep_of):
    first = names(sweep_of("train.learning_rate=[1e-3, 1]", "seed=[1]"))
    extended = names(sweep_of("SEED=[2, 1]", "train.learning-rate=[0.5, 1.0, 0.001]"))
    from_python = names(make_sweep(JOB, axes_of({"seed": range(1, 2), "train.learning_rate": np.array([1e-3, 1])})))
    assert set(first) < set(extended)
    assert first == from_python == ["notes-seed=1,train.learning_rate=0.001", "notes-seed=1,train.learning_rate=1"]


def test_a_large_number_is_named_by_its_exponent():
    assert trial_name("notes", {"train.max_grad_norm": 1e30}) == "notes-train.max_grad_norm=1e30"


def test_paths_that_end_alike_get_different_names_without_their_query():
    paths = ["a/train.jsonl", "b/train.jsonl", "A/train.jsonl", "s3://bucket/train.jsonl?region=x"]
    found = {trial_name("notes", {"data.train": path}) for path in paths}
    assert len(found) == 4 and {name[:-8] for name in found} == {"notes-data.train=train.jsonl-"}


@pytest.mark.parametrize("sweep", ["notes", "é" * 128])
def test_any_text_gives_a_valid_name_of_its_own(sweep):
    texts = ["", " ", "a", "A", "a.", "../..", "a/b", "a b", "a\nb", "日本語", "中文", AWKWARD, "x" * 500, "x" * 501]
    found = [trial_name(sweep, {"data.system": text, "model.config.A b": [text]}) for text in texts]
    assert len({name.lower() for name in found}) == len(texts)
    assert all(load_job(JOB, {"name": name}).name == name and len(name.encode()) <= 128 for name in found)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["seed=1"], "nothing to sweep"),
        ([], "nothing to sweep"),
        (["seed=[]"], "seed: the list is empty"),
        (["seed=[1,", "2]"], "seed: the shell has split this list"),
        (["seed=[1, {2]"], "seed: .*fix the YAML"),
        (["sead=[1, 2]"], "sead: unknown key"),
        (["seed=[1, -2]"], "seed: -2 is not valid"),
        (["seed=[1, 2]", "seed=3"], "seed: given twice"),
        (["train.learning_rate=[1e-3, 0.001]"], "2 trials are the same"),
        (["model.lora.rank=[4, 8]", "model.lora=null"], "2 trials are the same"),
        (["name=[a, b]"], "name: all the trials of a sweep share it"),
        (["cluster.image=[a, b]"], "cluster.image: all the trials"),
        ([f"seed={list(range(40))}", f"train.steps={list(range(1, 41))}"], "1,600 trials"),
        (["data.eval=[a.jsonl, null]"], "data.eval: a sweep ranks its trials on eval data"),
        (["seed=[1, 2]", "export.hub=me/model"], "export.hub: each trial would replace"),
    ],
)
def test_a_wrong_sweep_is_refused(sweep_of, arguments, message):
    with pytest.raises(JobError, match=message):
        sweep_of(*arguments)


def test_a_secret_among_the_values_is_refused_and_not_shown(sweep_of):
    with pytest.raises(JobError, match="credentials") as caught:
        sweep_of("data.train=[a.jsonl, 's3://me:hunter2@bucket/b.jsonl']")
    assert "hunter2" not in str(caught.value)


def test_trials_that_share_a_server_may_not_be_concurrent(sweep_of):
    with pytest.raises(JobError, match=r"--concurrent: sampling\.server"):
        sweep_of("seed=[1, 2]", "sampling.server=http://127.0.0.1:8000", concurrent=2)


def test_python_must_give_each_key_a_list():
    with pytest.raises(JobError, match=r"model\.path: give the values to try as a list"):
        axes_of({"model.path": "org/model"})
