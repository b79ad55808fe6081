"""Every setting that `predict`, `evaluate`, `generate` or `chat` is given is used or refused."""

import pytest

from raytrain_app import JobError, api
from raytrain_app.config.loading import load_job
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference import overrides
from raytrain_app.tools.inference.overrides import is_an_override, job_for_command
from tests.support.jobs import job_dict, train_on, write_rows
from tests.tools.inference.test_predict import prepared_for

JOB = {"model": {"path": "m"}, "data": {"train": "t.jsonl"}}
COMMANDS = ("predict", "evaluate", "generate", "chat")


def job_of(command, *given, run_threads=None, **keys):
    return job_for_command(command, load_job(JOB | keys, given), given, run_threads)


@pytest.mark.parametrize(
    ("override", "objective", "users"),
    [
        ("sampling.temperature=0.7", "sft", "predict generate chat"),
        ("Sampling={Temperature: 0.7}", "sft", "predict generate chat"),
        ("sampling.temperature=0.7", "classify", ""),
        ("eval.max_new_tokens=9", "sft", "predict generate chat"),
        ("eval={metrics: [bleu], max_new_tokens: 9}", "sft", "evaluate"),
        ("eval.max_new_tokens=9", "reward", ""),
        ("parallel.workers=2", "sft", "predict evaluate"),
        ("parallel.threads=2", "sft", "predict evaluate generate chat"),
        ("data.system=Be brief", "sft", "predict evaluate generate chat"),
        ("data.eval.path=e.jsonl", "sft", "evaluate"),
        ("data.overlong=truncate", "classify", "predict evaluate generate"),
        ("objective.beta=0.5", "dpo", "evaluate"),
        ("data.train=u.jsonl", "sft", ""),
        ("train={precision: fp32, steps: 3}", "sft", ""),
        ("checkpoint.every=3", "sft", ""),
        ("storage=elsewhere", "sft", "evaluate"),
        ("name=other", "sft", ""),
    ],
)
def test_a_command_takes_only_the_keys_that_it_uses(override, objective, users):
    taken = []
    for command in COMMANDS:
        try:
            job_of(command, override, objective=objective)
            taken.append(command)
        except JobError as error:
            assert str(error).lower().startswith(override.lower().partition("=")[0].partition(".")[0])
    assert taken == users.split()


def test_the_python_functions_refuse_before_any_worker_starts(fitted, tmp_path):
    with pytest.raises(JobError, match=r"train\.learning_rate: predict does not use it; .* raytrain train"):
        api.predict(fitted, [{"q": "sky?"}], tmp_path / "out.csv", {"train": {"learning_rate": 1}})
    with pytest.raises(JobError, match=r"eval\.patience: evaluate does not use it"):
        api.evaluate(str(fitted), ["data.eval=e.jsonl", "eval.patience=2", "eval.every=1"])


@pytest.mark.parametrize("option", [{"repeat": 2}, {"name": "new"}, {"prompt": "{q}"}, {"system": ""}])
def test_an_option_of_the_source_that_predict_would_ignore_is_refused(fitted, tmp_path, option):
    source = {"path": write_rows(tmp_path / "rows.jsonl", [{"q": "sky?"}]), **option}
    with pytest.raises(JobError, match=rf"INPUT\.{next(iter(option))}: "):
        prepared_for(fitted, load_job(JOB, {"data.train": source}).data.train)


def test_an_override_is_told_from_a_prompt():
    assert all(map(is_an_override, ["seed=1", "data.system=Be brief", "temperature=0.7", "sampling={top_k: 1}"]))
    assert not any(map(is_an_override, ["x=5", "y=2x+1, so x?", "name=Bob, age=3", "E=mc2", '{"a": "b=c"}', "seed"]))


def test_threads_come_from_an_override_the_environment_or_the_run(monkeypatch):
    def threads(*given):
        return job_of("predict", *given, run_threads=3).parallel.threads

    monkeypatch.setattr(overrides, "usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert (threads(), threads("parallel.workers=2"), threads("parallel.workers=4")) == (3, 3, "auto")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (threads(), threads("parallel={workers: 2}"), threads("parallel.threads=5")) == (1, 1, 5)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert threads() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    with pytest.raises(JobError, match="OMP_NUM_THREADS: 'many' is not valid"):
        threads()


def test_a_run_records_only_the_threads_that_its_user_chose(tiny, tmp_path):
    job = job_dict(tmp_path, tiny("llama"), [{"prompt": "sky?", "completion": "blue"}])
    for name, asked, recorded in (("own", "1", 1), ("auto", "auto", None)):
        run = train_on(1, job, "train.steps=1", f"name={name}", f"parallel.threads={asked}")
        assert FinishedRun.open(str(run.folder)).record.threads == recorded
