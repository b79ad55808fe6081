from pathlib import Path

import pytest

from raytrain_app import Job, JobError, load_job
from raytrain_app.config import yaml_text
from raytrain_app.config.keys import all_keys
from raytrain_app.config.schema.data import SourceSection
from raytrain_app.config.secrets import without_secrets
from raytrain_app.config.unknown_keys import OTHER_NAMES

LEAST = {"model": {"path": "m"}, "data": {"train": "t.jsonl"}}
TEXT = "model: {path: m}\ndata:\n  train: t.jsonl\n  system: café\ntrain:\n  learning_rate: 2e-5\n"


def from_text(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "my job.yaml").write_bytes(text.encode(encoding))
    return load_job(tmp_path / "my job.yaml", overrides)


def test_a_file_a_dict_and_a_job_give_the_same_job(tmp_path):
    job = from_text(tmp_path, TEXT)
    assert (job.name, job.train.learning_rate, job.train.batch_size, job.model.lora) == ("my job", 2e-5, 16, None)
    assert job == load_job(job) == load_job(job.model_dump()) == Job(**job.model_dump())
    assert load_job({**LEAST, "storage": Path("/runs")}).storage == "/runs"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TEXT.replace("\n", "\r\n"), "utf-8"),
        (TEXT, "utf-8-sig"),
        (TEXT, "utf-16"),
        (f"---\n{TEXT}parallel:\n", "utf-8"),
        (TEXT, "utf-16-le"),
        (TEXT, "cp1252"),
        (TEXT.replace(" ", "\xa0").replace("path:\xa0", "path: "), "utf-8"),
        (TEXT.replace("  ", "\t").replace("system: ", "system:\t"), "utf-8"),
        (f"```yaml\n{TEXT}```\n", "utf-8"),
        (TEXT.replace("2e-5", "' 2e-5'") + "  batch_size: '16'\n  steps: 'null'\nexport: {merge: 'True'}\n", "utf-8"),
        (TEXT.replace("data:", "Data :").replace("learning_rate", "Learning rate"), "utf-8"),
        (TEXT + "  schedule: ' Cosine'\n  precision: AUTO\nName: my job\n", "utf-8"),
    ],
)
def test_however_it_was_saved(tmp_path, text, encoding):
    assert from_text(tmp_path, text, encoding=encoding) == from_text(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.learning_rate=3e-4", 3e-4),
        ("train.learning_rate=1", 1.0),
        ("train.steps=010", 10),
        ("train.clip_norm=null", None),
        ("data.shuffle=false", False),
        ("parallel.shard=none", "none"),
        ("parallel.wrap=[A, B]", ["A", "B"]),
        ("model.lora.rank=4", 4),
        ("name=007", "007"),
        ("data.prompt={question}", "{question}"),
        ('data.prompt="{question}\\n"', "{question}\n"),
        ("data.system=Rule: a=b, #1 $(x)", "Rule: a=b, #1 $(x)"),
        ("data.eval=null", None),
        ("parallel.device=CPU", "cpu"),
        ("eval.metrics=[ROUGE, exact-match]", ["rouge", "exact_match"]),
        ("model.config={A: 'TRUE', b: '1'}", {"A": "TRUE", "b": "1"}),
        ("data.system= TRUE ", " TRUE "),
        ("data.train=a.csv", "a.csv"),
        ("data.train=2024", "2024"),
        ("data.train=[ab]*.csv", "[ab]*.csv"),
        ("data.train=[a.csv, 007]", ["a.csv", "007"]),
        ("data.train={path: x, Split: test, format: CSV}", SourceSection(path="x", split="test", format="csv")),
        ("data.eval=[a, {path: x, revision: 1.10}]", ["a", SourceSection(path="x", revision="1.10")]),
    ],
)
def test_overrides(override, expected):
    value = load_job(LEAST, [override])
    for name in override.partition("=")[0].split("."):
        value = getattr(value, name)
    assert value == expected and type(value) is type(expected)
    assert LEAST == {"model": {"path": "m"}, "data": {"train": "t.jsonl"}}


def test_epochs_on_the_command_line_replace_the_files_steps():
    train = load_job({**LEAST, "train": {"steps": 9}}, ["train.epochs=2"]).train
    assert (train.epochs, train.steps) == (2, None)


def test_text_that_looks_like_a_number_stays_text_through_a_file(tmp_path):
    job = from_text(tmp_path, f"name: 1.10\n{TEXT}", "model.revision=12e345", "data.system=089")
    assert (job.name, job.model.revision) == ("1.10", "12e345")
    assert from_text(tmp_path, yaml_text.dump(job.model_dump())) == job


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lerning_rate=1"], "train.lerning_rate: unknown key; did you mean learning_rate?"),
        (["learning_rate=1"], "learning_rate: unknown key; did you mean train.learning_rate?"),
        (["train.micro_batch_size=1"], "train.micro_batch_size: unknown key; did you mean train.micro_tokens?"),
        (["gradient_checkpointing=true"], "gradient_checkpointing: unknown key; did you mean train.recompute?"),
        (["data.limit=9"], "data.limit: unknown key; did you mean data.train.limit or data.eval.limit?"),
        (["data.eval={path: x, repeat: 2}"], "data.eval.repeat: evaluation counts each row once"),
        (["data.train=[a, {path: x, text: t, messages: m}]"], "data.train[1].messages: data.train[1].text already"),
        (["train.mn_learning_rate=0"], "train.mn_learning_rate: unknown key; did you mean min_learning_rate?"),
        (["train.final_learning_rate=0"], "train.final_learning_rate: unknown key; use batch_size, "),
        (["model.lora.rnak=8"], "model.lora.rnak: unknown key; did you mean rank?"),
        (
            ["model.lora.r=8"],
            "model.lora.r: unknown key; use rank, alpha, dropout, targets, experts, dora, rslora, also_train "
            "or train_tokens.",
        ),
        (["train.batch_size=many"], "train.batch_size: 'many' is not valid; use a whole number above 0."),
        (["train.batch_size=true"], "train.batch_size: true is not valid; use a whole number above 0."),
        (["train.learning_rate=.nan"], "train.learning_rate: nan is not valid; use auto or a number such as 2e-5."),
        (["train.warmup=1.5"], "train.warmup: 1.5 is not valid; use a fraction of the run below 1, or a whole"),
        (["parallel.shard=some"], "parallel.shard: 'some' is not valid; use all, node, data, context, none or a"),
        (["eval.metrics=[blue]"], "eval.metrics: ['blue'] is not valid; use a list out of"),
        (["train=3"], "train: 3 is not valid; use a mapping with keys out of batch_size"),
        (["name=../up"], "name: '../up' is not valid; use a folder name"),
        (["model=null"], "model.path: missing; give a hub name, a folder or a URI."),
        (["data.train.splt=x"], "data.train.splt: unknown key; did you mean split?"),
        (["data.train={path: x, kind: y}"], "data.train.kind: unknown key; use path, config, split"),
        (["data.train=[a, {path: b, formt: csv}]"], "data.train[1].formt: unknown key; did you mean format?"),
        (["data.eval=[{split: test}]"], "data.eval[0].path: missing; give a file"),
        (["data.train.format=ods"], "data.train.format: 'ods' is not valid; use auto, json"),
        (["data.train=[a, null]"], "data.train[1]: null is not valid; use a file"),
        (["data.train=[]"], "data.train: [] is not valid; use a file"),
        (["data.train=[a, b]", "data.train.split=x"], "data.train.split: data.train is a list"),
        (["train={steps: 1, Steps: 2}"], "train.steps: set twice"),
        (["train={1: 2}"], "train[1]: unknown key"),
        (["train.steps='1,200'"], "train.steps: '1,200' is not valid"),
        (["train.steps"], "train.steps: an override is key=value"),
        (["parallel={workers: 4, context: 3}"], "parallel.context: 3 does not divide 4 workers; use 1, 2 or 4"),
        (["parallel={workers: 6, shard: 4}"], "parallel.shard: 4 does not divide 6 workers; use 1, 2, 3 or 6"),
    ],
)
def test_a_mistake_names_its_key_and_its_fix_in_one_line(overrides, message):
    with pytest.raises(JobError) as error:
        load_job(LEAST, overrides)
    assert str(error.value).startswith(message) and "\n" not in str(error.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "train: {steps: 1}\n", "line 7: train is set twice"),
        ("model:\n\tpath: m\n" + TEXT[17:], "line 2: .* indent with spaces"),
        (TEXT.replace("system: café", "prompt: {question}"), "data.prompt: .* use a template in quotes"),
        ("", "a job file is a YAML mapping"),
        ("a: !!python/object/apply:os.getcwd []\n", "line 1: could not determine a constructor"),
        (BOMB, "past the limit"),
        ("a: &a [*a]\n", "past the limit"),
        ("[" * 5000, "past the limit"),
        ("#" * 2**21, "1 MiB at most"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    with pytest.raises(JobError, match=message):
        from_text(tmp_path, text)


def test_a_sound_file_is_not_mended(tmp_path):
    job = from_text(tmp_path, TEXT.replace("café", "|\n    \xa0a:\xa0b\n    \tc"))
    assert job.data.system == "\xa0a:\xa0b\n\tc\n"


def test_another_legacy_encoding_is_not_taken_for_windows_1252(tmp_path):
    with pytest.raises(JobError, match="line 4: not UTF-8"):
        from_text(tmp_path, TEXT.replace("café", "Отвечай кратко и вежливо"), encoding="cp1251")


def test_a_key_set_on_a_plain_source_keeps_its_path():
    job = load_job(LEAST, ["Data.Train.split=test", "data.train.delimiter=|"])
    assert job.data.train == SourceSection(path="t.jsonl", split="test", delimiter="|")
    assert load_job(job) == job


@pytest.mark.parametrize(
    "uri",
    [
        "s3://id:hunter/2@bucket/run",
        "s3://bucket/run?region=x&secret_key=hunter2",
        "abfs://box@account.test/run?sv=2024&sig=hunter2",
    ],
)
@pytest.mark.parametrize(
    "override",
    ["model.init_from=URI", "data.train.path=URI", "data.eval=[a, {Path: 'URI'}]", "data.chat_template=URI"],
)
def test_credentials_in_a_uri_are_refused_and_not_repeated(override, uri):
    with pytest.raises(JobError, match="holds credentials") as error:
        load_job(LEAST, [override.replace("URI", uri)])
    assert "hunter" not in str(error.value) and "hunter" not in without_secrets(f"can't open {uri}")


def test_links_in_a_template_and_uris_side_by_side_are_not_credentials():
    load_job(LEAST, ["data.chat_template={{ x }} see https://a.example, mail: b@a.example"])
    load_job(LEAST, ["data.train=['s3://a/x', 's3://b/v@2']"])


def test_other_trainers_names_lead_to_keys_that_exist():
    assert set(OTHER_NAMES) <= {".".join(path) for path in all_keys()}


@pytest.mark.parametrize(
    ("objective", "start"),
    [
        ("regression", "objective: 'regression' is not valid; use sft"),
        ({"kind": "regression"}, "objective.kind: 'regression' is not valid; use sft"),
        ({"kind": "dpo", "teacher": "a"}, "objective.teacher: dpo has no such setting"),
    ],
)
def test_a_wrong_objective_gives_one_line(objective, start):
    job = {"model": {"path": "a"}, "data": {"train": "b"}}
    for attempt in (
        lambda: load_job(job | {"objective": objective}),
        lambda: load_job(job).derived(objective=objective),
    ):
        with pytest.raises(JobError) as raised:
            attempt()
        assert str(raised.value).startswith(start) and "\n" not in str(raised.value)
