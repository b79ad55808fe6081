"""How a classifier reads its labels and finds its columns, in every format."""

import csv
import json
from dataclasses import replace
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain_app import JobError, load_job, plan
from raytrain_app.prepare.data import prepare_inputs
from raytrain_app.prepare.pipeline import open_without_weights
from raytrain_app.reporting.preview import describe_data
from raytrain_app.run.migrations.job_file import with_first_classes
from tests.support.classifiers import MULTI, REGRESSION, SINGLE
from tests.support.jobs import write_rows

ASKS = r"^objective\.problem_type: the label .* \(.*(line|row) \d+\) .*; set .*"


def write_table(path, rows):
    """Writes the rows in the format of the path's suffix. A table gets a list as pandas would spell it."""
    names = list(rows[0])
    lines = [names, *([str(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)]
    if path.suffix == ".jsonl":
        return write_rows(path, rows)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(path)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(lines)
    return str(path)


def labelled(*labels):
    return [{"text": f"the sky {number}", "label": label} for number, label in enumerate(labels)]


def with_class_names(path, rows, feature):
    """Writes Parquet as `datasets` does, whose label column has this feature."""
    description = json.dumps({"info": {"features": {"label": feature}}})
    pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": description}), path)
    return str(path)


@pytest.fixture
def job_of(tiny_base, tmp_path):
    def job_of(rows, *settings, suffix=".csv"):
        train = write_table(tmp_path / f"rows{suffix}", rows) if isinstance(rows[0], dict) else rows
        job = {"objective": "classify", "model": {"path": tiny_base("bert")}, "data": {"train": train}}
        return load_job(job | {"storage": str(tmp_path / "runs")}, settings)

    return job_of


def described(job, tokenisation=None):
    """Returns the resolved objective, and what `raytrain data` shows."""
    model = open_without_weights(job)
    vocabulary = replace(model.vocabulary, tokenisation=tokenisation) if tokenisation else model.vocabulary
    inputs = prepare_inputs(model.job, model.source.config(), vocabulary, date.today(), lambda _: None)
    shown = describe_data(inputs.job, inputs.examples, inputs.prepared, model.tokenizer)
    return model.job.objective, shown | {"fingerprint": inputs.prepared["train"].fingerprint}


def read(job):
    objective, shown = described(job)
    return objective.problem_type, objective.labels, [sample["target_text"] for sample in shown["samples"]]


@pytest.mark.parametrize(
    ("labels", "problem", "classes", "targets"),
    [
        ([4.5, 1.25, 3.0], REGRESSION, ["score"], ["4.5", "1.25", "3"]),
        ([["late", "dirty"], ["late"], []], MULTI, ["dirty", "late"], ["dirty, late", "late", ""]),
        ([[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]], MULTI, ["LABEL_0", "LABEL_1", "LABEL_2"], ["LABEL_0, LABEL_2", "LABEL_1"]),
        ([[0, 1], [1], [0]], MULTI, ["0", "1"], ["0, 1", "1", "0"]),
        ([1.0, 0.0, 2.0], SINGLE, ["0", "1", "2"], ["1", "0", "2"]),
        (["250.0", "250.00"], SINGLE, ["250.0", "250.00"], ["250.0", "250.00"]),
    ],
)
def test_a_label_means_the_same_in_every_format(job_of, labels, problem, classes, targets):
    for suffix in (".csv", ".jsonl", ".parquet", ".xlsx"):
        assert read(job_of(labelled(*labels), suffix=suffix)) == (problem, classes, targets), suffix


@pytest.mark.parametrize(
    ("labels", "settings", "targets"),
    [
        (["['a' 'b']", '["b, c"]', "[a, b]", "('a',)", "a"], [], ["a, b", "b, c", "a, b", "a", "a"]),
        (["[0. 1.]", "[1. 1.]"], ["objective.labels=[x, y]"], ["y", "x, y"]),
        (["a,b", "b; c", "a|c", "", "[a]"], [f"objective.problem_type={MULTI}"], ["a, b", "b, c", "a, c", "", "a"]),
        (["a,b", "b"], ["objective.labels=[b, a]"], ["b, a", "b"]),
        (["a,b", "b"], [f"objective.problem_type={SINGLE}"], ["a,b", "b"]),
        (["a,b", "b"], ["objective.labels=['a,b', b]"], ["a,b", "b"]),
        (["['a']", "['b']"], [f"objective.problem_type={SINGLE}"], ["a", "b"]),
        (["[spam]", "(none)"], [], ["[spam]", "(none)"]),
        ([4, 1, 3], [f"objective.problem_type={REGRESSION}"], ["4", "1", "3"]),
        (["250", "250.0", "401.9"], [f"objective.problem_type={SINGLE}"], ["250", "250.0", "401.9"]),
        (["250.0", "250.00"], ["objective.labels=[250.00, 250.0]"], ["250.0", "250.00"]),
        (["007", "012", "3"], ["objective.labels=[007, 012, 3]"], ["007", "012", "3"]),
        (["no", "yes"], ["objective.labels=[no, yes]"], ["no", "yes"]),
        (["TRUE", "FALSE"], ["objective.labels=[false, true]"], ["true", "false"]),
        (["caf\u00e9", "cafe\u0301", "tea"], [], ["caf\u00e9", "caf\u00e9", "tea"]),
        (["a\u00a0b", "\U0001f469\u200d\U0001f4bb"], [], ["a\u00a0b", "\U0001f469\u200d\U0001f4bb"]),
        (["a\u00a0b", "a b", "c\u200b", "c"], [], ["a b", "a b", "c", "c"]),
        (["Spam", "spam", "ham"], ["objective.labels=[ham, spam]"], ["spam", "spam", "ham"]),
        (["A", "a"], ["objective.labels=[a, A]"], ["A", "a"]),
    ],
)
def test_labels_are_read_as_they_were_meant(job_of, labels, settings, targets):
    assert read(job_of(labelled(*labels), *settings))[2] == targets


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (["card_arrival,urgent", "lost_card"], [], f"{ASKS}{MULTI} if .* {SINGLE} if"),
        ([4, 1, 3], [], f"{ASKS}{REGRESSION} if .* {SINGLE} if"),
        ([1, 2, 3, 4, 5] * 4, [], ASKS),
        ([1.1, 1.2, 2.1] * 4, [], ASKS),
        ([4.5, 1.25, "n/a"], [], ASKS),
        (["45%", "12.5%", "80%"], [], f"{ASKS}{REGRESSION}"),
        (["4,5", "1,25", "3,0"], [], f"{ASKS}{REGRESSION}"),
        ([["a"], ["b"]], [], ASKS),
        ([[0.5, 2], [1.5, 2]], [], f"{ASKS}{REGRESSION}"),
        ([4.5, "4,5"], [f"objective.problem_type={REGRESSION}"], "line 3: the label '4,5' is not a number"),
        ([4.5, "1e99"], [], "line 3: the score 1e99 is past the limit"),
        ([4.5, "[1, 2]"], [f"objective.problem_type={REGRESSION}"], "line 3: the label has 2 scores"),
        ([[0, 1, 1], [1, 1]], [], "line 3: the label has 2 flags, for 3 classes"),
        (["Spam", "spam", "ham"], [], r"^objective.labels: 'Spam' \(.*line 2\) and 'spam' \(.*line 3\) may be one"),
        (["a", "b", "c\nd"], [], r"the label has a line break or a control character \('\\n'\)"),
        (["a", "b"], ["eval.best=pearson"], "eval.best: pearson is not measured; use .* macro_f1"),
        ([4.5, 2], ["objective.top_k=2"], "objective.top_k: a regression has no classes"),
        (["a", "b"], ["objective.labels=[a]"], "objective.labels: a classifier needs two classes"),
        (["a", "b"], ["objective=sft", "data.text_pair={b}"], "data.text_pair: sft does not read it"),
    ],
)
def test_unclear_or_bad_labels_are_an_error_that_names_the_fix(job_of, labels, settings, message):
    with pytest.raises(JobError, match=message):
        read(job_of(labelled(*labels), *settings))


def test_whole_numbers_in_a_column_of_scores_are_asked_about_and_then_summarised(job_of):
    rows = [{"text": "a", "stars": number % 3} for number in range(9)]
    with pytest.raises(JobError, match=ASKS):
        read(job_of(rows, "data.label={stars}"))
    shown = described(job_of(rows, "data.label={stars}", f"objective.problem_type={REGRESSION}"))[1]
    assert shown["scores"] == {"min": 0, "mean": 1, "max": 2}


def test_a_header_of_other_names_is_not_doubted(job_of, tiny):
    settings = ["objective=sft", f"model.path={tiny('llama')}", "data.text={text}"]
    with pytest.raises(JobError, match=r"^[^\n]*line 2: data.text names the column text, which this row lacks[^\n]*$"):
        read(job_of([{"review": "so good", "stars": 3}], *settings))


def test_a_second_text_that_the_job_leaves_out_stops_it(job_of):
    rows = [{"text_a": "red", "text_b": "blue", "label": label} for label in "xy"]
    with pytest.raises(JobError, match=r"the column text_b holds one text of a pair.* data\.text_pair"):
        read(job_of(rows, "data.text={text_a}"))


def test_a_plan_asks_too(job_of):
    with pytest.raises(JobError, match=ASKS):
        plan(job_of(labelled("a,b", "c")))


def test_the_spellings_of_several_files_are_one_class(job_of, tmp_path):
    files = [
        write_table(tmp_path / "a.csv", labelled("TRUE", "3.0")),
        write_table(tmp_path / "b.jsonl", labelled(True, 3)),
    ]
    assert described(job_of(files))[1]["classes"] == {"3": 2, "true": 2}


def test_a_data_sets_class_names_are_read_in_lists_and_never_beside_their_numbers(job_of, tmp_path):
    feature = {"names": ["neg, or bad", "pos"], "_type": "ClassLabel"}
    lists = with_class_names(tmp_path / "lists.parquet", labelled([1, 0], [1]), {"feature": feature, "_type": "List"})
    files = [lists, write_table(tmp_path / "more.jsonl", labelled(["pos"], []))]
    shown = described(job_of(files))[1]
    assert shown["classes"] == {"neg, or bad": 1, "pos": 3}
    assert shown["sources"][1]["classes"] == {"neg, or bad": 0, "pos": 1}
    named = with_class_names(tmp_path / "named.parquet", labelled(1, 0), feature)
    with pytest.raises(JobError, match=r"b\.csv, line 2: the label 1 is the number of the class 'pos' \(.*named"):
        read(job_of([named, write_table(tmp_path / "b.csv", labelled(1))]))


def test_a_column_for_each_class_makes_a_multi_hot_vector(job_of):
    rows = [{"text": "a", "toxic": 1, "rude": 0}, {"text": "b", "toxic": 1, "rude": 1}]
    job = job_of(rows, "data.label={toxic},{rude}", "objective.labels=[toxic, rude]")
    assert read(job) == (MULTI, ["toxic", "rude"], ["toxic", "toxic, rude"])


@pytest.mark.parametrize(
    ("columns", "settings", "text"),
    [
        (["sentence"], [], "red"),
        (["Premise", "Hypothesis"], [], "red|blue"),
        (["sentence", "question"], [], "blue|red"),
        (["text", "text_pair"], [], "red|blue"),
        (["text", "text_pair"], ["data.ignore=[text_pair]"], "red"),
        (["premise", "hypothesis"], ["data.ignore=[hypothesis]"], "red"),
        (["a", "b"], ["data.text={b}", "data.text_pair={a}"], "blue|red"),
    ],
)
def test_the_usual_columns_are_found(job_of, columns, settings, text):
    rows = [dict(zip(columns, ("red", "blue"), strict=False)) | {"labels": label} for label in "xy"]
    job = job_of(rows, *settings)
    expected = open_without_weights(job).tokenizer(*text.split("|")).input_ids
    assert described(job)[1]["samples"][0]["input_ids"] == expected


TAGGED = [{"tokens": ["Ann", "is", "in"], "ner_tags": [3, 0, 0]}]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"review": "so good", "label": label} for label in "ab"], [], r'have no text; .* data.text: "\{review\}"\.$'),
        (
            [{"review": "so good", "mood": label} for label in "ab"],
            ["data.label={mood}"],
            r'data.text: "\{review\}"\.$',
        ),
        (
            [{"review": "so good", "mood": "a"}],
            [],
            r'no text and no label; .*"\{review\}" and data.label: "\{mood\}"\.$',
        ),
        (TAGGED, [], "ner_tags has a tag for each item of tokens, which is token classification"),
        (TAGGED, ["data.text={tokens}", "data.label={ner_tags}"], "which is token classification"),
    ],
)
def test_a_missing_column_gets_one_message_with_its_cause(job_of, rows, settings, message):
    for suffix in (".csv", ".jsonl"):
        with pytest.raises(JobError, match=message) as raised:
            read(job_of(rows, *settings, suffix=suffix))
        assert "\n" not in str(raised.value) and "folder" not in str(raised.value)


@pytest.mark.parametrize("labels", [(4.5, 2, 4.25), (["a", "b"], ["a"], ["b"])])
def test_the_fingerprint_covers_every_label(job_of, labels):
    first, second, other = labels
    one, another = (described(job_of(labelled(first, last)))[1]["fingerprint"] for last in (second, other))
    assert one != another


def test_single_label_rows_have_the_fingerprint_that_a_stored_run_recorded(job_of):
    stored = Path(__file__).parents[1] / "stored/format-2"
    job = job_of([str(stored / "labels.jsonl")], f"model.path={stored / 'base'}")
    assert described(job)[1]["fingerprint"] in (stored / "classifier/job.yaml").read_text()


def test_an_earlier_run_keeps_its_classes_and_reads_one_text(job_of):
    rows = [row | {"text_pair": "blue"} for row in labelled("Spam", "spam", "250.00", "a,b", "c\u00a0d")]
    job = job_of(rows, "data.bad_rows=skip")
    earlier = job.derived(objective={"labels": ["250", "Spam", "a,b", "spam"]})
    objective, shown = described(with_first_classes(job, earlier, 3), tokenisation=3)
    assert objective.problem_type == SINGLE and shown["classes"] == {"250": 1, "Spam": 1, "a,b": 1, "spam": 1}
    assert shown["samples"][0]["text"] == "<s>the sky 0</s>" and shown["skipped"] == 1
