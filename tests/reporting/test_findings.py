"""What a report says first, on runs that are written by hand so that the right answer is known."""

import json
import shutil

import pytest

from raytrain_app import load_job
from raytrain_app.reporting.page.replies import checksum
from raytrain_app.reporting.page.writing import write_report
from raytrain_app.reporting.units import Meaning
from tests.support.pages import MARKUP, Page, page_of, reply_pair, write_run

EXACT = "eval.metrics=[exact_match]"


def scores(loss, exact_match):
    return {"eval_loss": loss, "eval_exact_match": exact_match}


@pytest.mark.parametrize(
    ("after", "title", "text"),
    [
        (scores(1, 75), "The model improved", "loss fell from 2 to 1, and exact match rose from 25.0% to 75.0%."),
        (scores(3, 25), "The model got worse", "loss rose from 2 to 3, and exact match stayed at 25.0%."),
        (scores(1, 0), "Some held-out scores improved, and some", "exact match fell from 25.0% to 0.0%."),
        (scores(1.999, 25), "The model did not improve", "loss fell from 2 to 1.999"),
    ],
)
def test_the_verdict_comes_first_and_goes_by_every_held_out_score(tmp_path, after, title, text):
    data = {"eval": {"rows": 8, "used": 8}}
    page = page_of(write_run(tmp_path / "a", EXACT, initial=scores(2, 25), evaluations={4: after}, data=data))
    verdict = page.text.partition("|Before and after|")[0]
    assert f"|{title}" in verdict and "|On 8 eval rows, " in verdict and text in verdict
    assert page.chart_titles()[0] == "Training loss, nats per token"
    assert not any(title.startswith("Eval") for title in page.chart_titles())  # each has two points


def test_the_ties_at_the_start_of_dpo_are_not_a_score_to_improve_on(tmp_path):
    initial = {"eval_loss": 0.69, "eval_rewards/accuracies": 0, "eval_rewards/margins": 0}
    after = {"eval_loss": 0.9, "eval_rewards/accuracies": 0.25, "eval_rewards/margins": -1}
    text = page_of(write_run(tmp_path / "a", "objective=dpo", initial=initial, evaluations={4: after})).text
    assert "|The model got worse" in text and "|Preference accuracy|all tied|25.0%|Reward margin|" in text


def test_a_run_without_eval_data_claims_nothing(tmp_path):
    text = page_of(write_run(tmp_path / "a", "data.eval=null")).text
    assert "is not known|The training loss went from 2 to 0.5. No rows were held out" in text
    assert "What to look at" not in text and "Before and after" not in text


def test_overfitting_leaks_spikes_copies_and_lost_rows_are_named_with_what_to_run(tmp_path):
    evaluations = {
        2: {"eval_loss": 1.0},
        3: {"loss": 9.0, "worst_rows": [{"row": f"{MARKUP}, line 7", "loss": 12.5}]},
        4: {"eval_loss": 1.5},
    }
    train = {"rows": 100, "used": 94, "skipped": 2, "dropped": 3, "equal": 1, "truncated": 4, "copies": 5, "leaked": 0}
    data = {"train": train | {"notes": [MARKUP]}, "eval": {"rows": 10, "used": 8, "leaked": 2, "copies": 0}}
    run = write_run(tmp_path / "my runs/a", initial={"eval_loss": 2}, evaluations=evaluations, data=data)
    page = page_of(run)
    found = page.part("What to look at", "Before and after")
    assert "was best at step 2, with 1. At the exported step 4 it is 1.5." in found
    assert f"|raytrain export '{run}' --checkpoint best|" in found and found.count(f"|raytrain audit '{run}'|") == 3
    assert "leave out 2 eval rows" in found and "repeat an earlier row exactly: 5." in found
    assert f"Step 3, with a loss of 9. Worst rows: {MARKUP}, line 7 (loss 12.5)" in found
    assert "2 training rows skipped as bad, 3 training rows dropped as too long, 4 training rows cut" in found
    table = "Rows|Used|Skipped|Cut|Exact copies|Also in training|Training|100|94|6|4|5|Eval|10|8|2"
    assert page.part("Data", "Curves") == f"{table}|Training data: {MARKUP}"
    assert "Eval loss, nats per token" in page.chart_titles() and "script" not in dict(page.tags)


def cards_in(page):
    return [
        {name[3:] for name in each["class"].split() if name[:3] == "is-"} for tag, each in page.tags if tag == "article"
    ]


def test_replies_are_marked_and_the_worse_come_first(tmp_path):
    pairs = [("no", "right"), ("right", "right"), ("no", "no"), ("right", "no"), ("no", "never")]
    replies = [reply_pair(f"question {number}", *pair) for number, pair in enumerate(pairs, 1)]
    replies.append(reply_pair("when?", "", "on Monday at 6 pm", reference="on Friday at 6 pm"))
    replies[-1][0]["prompt_checksum"] = checksum("another prompt")  # so it is not this prompt's earlier reply
    page = page_of(write_run(tmp_path / "a", EXACT, replies=replies))
    assert [card - {"all"} for card in cards_in(page)] == [
        {"wrong", "changed", "worse"},
        {"wrong"},
        {"wrong", "changed"},
        {"wrong"},
        {"changed", "better"},
        set(),
    ]
    shown = page.part("Replies", "Data")
    assert "|All (6)|Wrong (4)|Worse (1)|Better (1)|Changed (3)|" in shown and shown.count("Be brief.") == 1
    assert "#4|user|question 4|Before training|right|right|After training|wrong|no|Reference|right" in shown
    assert "|when?|Reply|wrong|on|Monday|at 6 pm|" in shown and "im_start" not in shown


@pytest.mark.parametrize(("rewards", "wrong"), [((1, 0.5), {"wrong"}), ((7, 0.5), set()), ((0.9, 0.5), set())])
def test_a_reward_makes_a_reply_wrong_only_on_a_scale_from_0_to_1(tmp_path, rewards, wrong):
    before, after = ({"text": "a", "prompt": "?", "reward": reward} for reward in rewards)
    assert cards_in(page_of(write_run(tmp_path / "a", replies=[(before, after)]))) == [{"all", "worse"} | wrong]


def sweep(folder, losses, *overrides):
    return [
        write_run(
            folder / f"trial-{number}",
            f"train.learning_rate={number}e-3",
            *overrides,
            initial={"eval_loss": 2},
            evaluations={2: {"eval_loss": early}, 4: {"eval_loss": late}},
            replies=[reply_pair("sky?", "", "right" if number < 3 else "no")],
        )
        for number, (early, late) in enumerate(losses, 1)
    ]


def test_a_comparison_ranks_by_the_best_step_and_shows_what_differs(tmp_path):
    page = page_of(*sweep(tmp_path, [(1.5, 1.2), (1.1, 1.0), (0.9, 1.4)]))
    verdict = "Its eval loss is 0.9, at step 2. Before training it was 2. The next run is trial-2, with 1."
    assert f"|trial-3 is the best run|{verdict}|" in page.text
    ranking = page.part("Ranking", "What to look at").replace("|Finished, 4 of 4 steps", "")
    assert ranking.endswith("|best|trial-3|0.003|loss|0.9|2|2|trial-2|0.002|loss|1|4|3|trial-1|0.001|loss|1.2|4")
    assert ranking.startswith("Rank|Run|train.learning_rate|Best") and "the highest train.learning_rate" in page.text
    assert "|sky?|trial-3|wrong|no|trial-2|trial-1|right|right|Reference|" in page.text


def test_a_comparison_marks_no_best_run_among_scores_that_measure_different_things(tmp_path):
    (plain,) = sweep(tmp_path / "a", [(1, 1)])
    (other,) = sweep(tmp_path / "b", [(0.5, 0.5)], "objective=dpo")
    page = page_of(plain, other)
    assert "can't be ranked|Their scores measure different things, since they differ in objective.kind." in page.text
    assert "|best|" not in page.part("Ranking", "Before and after")


@pytest.mark.parametrize(
    ("settings", "metric", "value", "shown", "direction"),
    [
        (["objective=classify"], "eval_accuracy", 0.719, "71.9%", "max"),
        (["objective=classify"], "eval_mae", 0.719, "0.719", "min"),
        (["objective=dpo"], "eval_rewards/accuracies", 1, "100.0%", "max"),
        (["objective=kto"], "eval_kl", 0.5, "0.5", None),  # which rises as the model learns
        (["eval.metrics=[rouge]"], "eval_rougeL", 34.25, "34.2/100", "max"),
        (["eval.metrics=[pass@4]"], "eval_pass@4", 50, "50.0%", "max"),
        ([EXACT, "data.eval=[{path: e, name: a_b}]"], "eval_a_b_exact_match", 0.5, "0.5%", "max"),
        (["eval.metrics=[mine:accuracy]"], "eval_accuracy", 71.9, "71.9", None),  # the user's own has no known unit
        (["eval={metrics: [mine:edits], best: edits, direction: min}"], "eval_edits", 3, "3", "min"),
    ],
)
def test_a_score_has_its_unit_and_direction(settings, metric, value, shown, direction):
    meaning = Meaning.of(load_job({"model": {"path": "m"}, "data": {"train": "t", "eval": "e"}}, settings), metric)
    assert (meaning.show(value), meaning.direction) == (shown, direction)


def test_every_stored_run_has_a_whole_report(pytestconfig, tmp_path):
    stored = pytestconfig.rootpath / "tests/stored"
    runs = sorted(file.parent for file in stored.glob("*/*/job.yaml"))
    write_report(list(map(str, runs)), str(tmp_path / "all.html"))
    assert f"{len(runs)} runs compared" in Page(tmp_path / "all.html").text and len(runs) > 20

    for name in ("format-1/lora", "format-2-tokenisation-4/dpo", "format-2-tokenisation-4/dpo-stopped"):
        run = shutil.copytree(stored / name, tmp_path / name)
        text = page_of(run).text
        assert all(f"|{heading}|" in text for heading in ("Data", "Training", "Settings"))
    assert json.loads((run / "starts.jsonl").read_text())["ended"].startswith("paused")
    assert "|It was stopped at step 1 of 4|" in text and "|Stops|1|" in text
    assert "estart" not in text and "paused" not in text
