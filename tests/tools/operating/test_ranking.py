"""`raytrain runs` shows each run's best eval score, and ranks only the scores that measure the same thing."""

import json

import pytest

from raytrain_app.reporting.best_score import differing_keys, read_best_score
from tests.support.pages import write_run
from tests.tools.operating.test_runs import command

BY_EXACT_MATCH = "eval={metrics: [exact_match], best: exact_match, direction: max}"


def test_runs_are_sorted_by_their_best_step_in_groups_of_one_metric(tmp_path):
    def run(name, metric, values, *settings):
        write_run(tmp_path / name, *settings, evaluations={step: {metric: value} for step, value in values.items()})

    run("a", "eval_loss", {2: 1.5, 4: 1.0})
    run("b", "eval_exact_match", {2: 25, 4: 50}, BY_EXACT_MATCH)
    run("c", "eval_loss", {1: None, 2: 0.5, 3: 0.5, 4: 3.0})
    run("d", "eval_loss", {})
    run("e", "eval_exact_match", {2: 62.5, 4: 0}, BY_EXACT_MATCH)
    run("f", "eval_loss", {4: 0.1})
    for file in (tmp_path / "f").glob("*job.yaml"):
        file.write_text("[")

    table, *groups, note = command("runs", tmp_path, "--sort", "best").split("\n\n")
    header, *first = table.splitlines()
    cells = slice(header.index("BEST EVAL SCORE"), header.index("LAST LOSS"))
    assert [[(row[0], row[cells].strip()) for row in rows] for rows in (first, *map(str.splitlines, groups))] == [
        [("c", "loss 0.5 (step 2)"), ("a", "loss 1 (step 4)")],
        [("e", "exact_match 62.5% (step 2)"), ("b", "exact_match 50.0% (step 4)")],
        [("d", ""), ("f", "")],
    ]
    assert "since the scores differ in eval.best." in note
    assert [row[0] for row in command("runs", tmp_path).splitlines()[1:]] == list("abcdef")

    records = json.loads(command("runs", tmp_path, "--sort", "best", "--json"))
    assert [each["name"] for each in records] == list("caebdf") and records[-1]["best"] is None
    score = {"metric": "exact_match", "value": 50, "step": 4, "direction": "max"}
    assert records[3]["best"] == score | {"group": 2, "rank": 2}


@pytest.mark.parametrize(
    ("shared", "change", "tokens", "keys"),
    [
        ([], "train.learning_rate=1", "8 examples, tokens a", []),
        ([], "data.eval=/moved.jsonl", "8 examples, tokens a", []),
        ([], "model.path=org/larger", "8 examples, tokens a", []),
        ([], "data.system=Be brief.", "8 examples, tokens b", []),
        ([], "model.path=org/another-tokenizer", "8 examples, tokens b", ["model.path"]),
        ([BY_EXACT_MATCH], "model.path=org/another-tokenizer", "8 examples, tokens b", []),
        ([], "data.eval=/other.jsonl", "8 examples, tokens b", ["data.eval"]),
        ([], "seed=0", "9 examples, tokens b", ["data.eval"]),  # the file was edited
        (["objective={kind: dpo}"], "objective.beta=0.5", "8 examples, tokens a", ["objective.beta"]),
        (["objective={kind: dpo}", BY_EXACT_MATCH], "objective.beta=0.5", "8 examples, tokens a", []),
    ],
)
def test_scores_are_comparable_unless_a_setting_changes_what_they_measure(tmp_path, shared, change, tokens, keys):
    evaluations = {4: {"eval_loss": 1, "eval_exact_match": 50}}
    first = write_run(tmp_path / "a", *shared, evaluations=evaluations, content={"data.eval": "8 examples, tokens a"})
    second = write_run(tmp_path / "b", *shared, change, evaluations=evaluations, content={"data.eval": tokens})
    assert differing_keys([read_best_score(str(run)) for run in (first, second)]) == keys
