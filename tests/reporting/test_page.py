import re
import shutil

import pytest
from huggingface_hub import ModelCard

from raytrain_app import JobError, load_job
from raytrain_app.reporting.card import Subject, model_card
from raytrain_app.reporting.page import charts
from raytrain_app.reporting.page.writing import write_report
from tests.support.commands import raytrain
from tests.support.faults import StopAfter
from tests.support.jobs import LORA, read_lines, token_rows, train_on
from tests.support.pages import MARKUP, Page


def test_a_run_ends_with_a_page_of_its_curves_layout_stops_and_replies(job_for, tmp_path, monkeypatch):
    job = job_for("llama", rows=[{"prompt": MARKUP, "completion": "blue"}, {"prompt": "grass?", "completion": "green"}])
    job["data"] |= {"eval": job["data"]["train"], "system": MARKUP}
    settings = ["train={steps: 5, learning_rate: 0.05}", "eval={metrics: [exact_match], max_new_tokens: 2}", LORA]
    paused = train_on(1, job, *settings, task=StopAfter(2))
    assert write_report([str(paused.folder)], None).name == "report.html"
    assert "Stopped, 2 of 5 steps" in Page(paused.folder / "report.html").text

    trained = train_on(4, job, *settings, "parallel={workers: 4, context: 2, shard: data}")
    page = Page(trained.folder / "report.html")
    assert "Finished, 5 of 5 steps" in page.text and "stopped: it was interrupted" in page.text
    assert "|Stops|1|" in page.text and "estart" not in page.text
    assert "node1|rank 2|shard group 0|context group 1|rank 3|shard group 1|context group 1" in page.text
    before, after = trained.metrics["initial_eval_loss"], trained.metrics["eval_loss"]
    assert f"Loss|(nats per token)|{before:.4g}|{after:.4g}|" in page.text and "from step 5." in page.text
    initial = read_lines(trained.folder / "starts.jsonl")[0]["initial_replies"]
    final = read_lines(trained.folder / "generations.jsonl")[0]["text"]
    replies = f"Before training|wrong|{initial[0]}|After training|{'right' if final == 'blue' else 'wrong'}|{final}"
    assert f"{replies}|Reference|blue" in page.text.replace("cut short|", "") and initial[0] != final
    judged = [each["right"] for each in read_lines(trained.folder / "generations.jsonl")]
    exact_match = f"{50 * sum(judged):.1f}%"
    assert 50 * sum(judged) == trained.metrics["eval_exact_match"] and f"Exact match|0.0%|{exact_match}|" in page.text
    assert (
        page.part("Data", "Curves")
        == "Rows|Used|Skipped|Cut|Exact copies|Also in training|Training|2|2|0|0|0|Eval|2|2|0|0|0"
    )
    heights = [y for _, y in page.curves()[0]]
    shown, real = (
        [(each - values[0]) / (values[-1] - values[0]) for each in values] for values in (heights, trained.losses)
    )
    assert shown == pytest.approx(real, abs=0.01)
    assert page.text.count(MARKUP) >= 2 and not {"script", "img"} & {tag for tag, _ in page.tags}
    links = [value for _, each in page.tags for name, value in each.items() if name in ("src", "href")]
    assert set(links) == {"data:,", "#replies"} and not re.search(r"url\(|@import", page.text)

    for kind, library in (("model", "transformers"), ("adapter", "peft")):
        card = ModelCard.load(trained.folder / kind / "README.md")
        assert card.data.library_name == library and f"{trained.metrics['eval_loss']:.4g}" in card.text
        assert f"| 0.0% | {exact_match} |" in card.text and "| loss (nats per token) |" in card.text
        assert str(tmp_path.parent) not in card.content and card.data.base_model is None


def test_runs_of_any_release_are_compared_without_torch(job_for, tmp_path, pytestconfig):
    new = train_on(1, job_for("llama"), "train.steps=3", "train.learning_rate=0.5").folder
    old = shutil.copytree(pytestconfig.rootpath / "tests/stored/format-1/lora", tmp_path / "old")
    with (old / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "lo')
    (tmp_path / "torch.py").write_text("raise ImportError")
    done = raytrain("report", new, old, cwd=tmp_path)
    page = Page(tmp_path / "comparison.html")
    assert done.stdout.strip() == str(tmp_path / "comparison.html") and [len(x) for x in page.curves()[:2]] == [3, 2]
    differences = page.text.partition("Settings that differ")[2].partition("Curves")[0]
    assert "train.learning_rate|0.5|" in differences and "weight_decay" not in differences

    for runs, output, message in (
        ([new], str(new / "job.yaml"), "not an HTML file"),
        ([tmp_path], None, "no run here"),
    ):
        with pytest.raises(JobError, match=message):
            write_report(list(map(str, runs)), output)


def test_a_comparison_says_which_step_each_evaluation_is_from(job_for, tmp_path):
    job = job_for("llama")
    settings = [f"data.eval={job['data']['train']}", "train.steps=4", "eval.every=2"]
    paused = train_on(1, job, *settings, "name=paused", task=StopAfter(3))
    best = train_on(1, job, *settings, "name=best", "train.learning_rate=0", "export.checkpoint=best")
    write_report([str(paused.folder), str(best.folder)], str(tmp_path / "both.html"))

    start, paused_loss = (f"{run.lines[1]['eval_loss']:.4g}" for run in (best, paused))
    scores = Page(tmp_path / "both.html").part("Before and after", "Curves")
    assert f"|paused|2|{start} →|{paused_loss}" in scores and f"|best|2|{start} →|{start}" in scores


@pytest.mark.parametrize("values", [[0.0], [3.0] * 5, [1e-7, 2e-5], [-2, 1e30], [1 + 1e-12, 1], list(range(100_000))])
@pytest.mark.parametrize("from_zero", [False, True])
def test_any_curve_stays_in_its_frame_and_is_small(values, from_zero):
    chart = charts.chart("", [list(enumerate(map(abs, values), 1)), []], [[1], []], from_zero)
    assert 0 < len(chart.curves[0].points) <= 400 and 2 <= len({label for _, label in chart.y_ticks}) <= 7
    assert all(
        charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y, _ in chart.curves[0].points
    )


def test_rows_that_are_skipped_cut_or_held_out_are_counted(job_for):
    job = job_for("llama", rows=[*token_rows(), {"input_ids": "bad"}])
    settings = ["data.bad_rows=skip", "data.max_length=55", "data.overlong=truncate", "data.eval_fraction=0.25"]
    page = Page(train_on(1, job, *settings, "train.steps=1").folder / "report.html")
    assert page.part("Data", "Training data").startswith(
        "Rows|Used|Skipped|Cut|Exact copies|Training|7|6|1|1|0|Eval|2|2|"
    )
    assert "1 training row skipped as bad, 1 training row cut to fit" in page.text and "line 9" in page.text


def test_a_card_names_its_hub_base_and_keeps_a_name_as_text():
    job = {"name": "a_b_ @c", "model": {"path": "org/base", "revision": "abc"}, "data": {"train": "t"}}
    job = load_job(job, ["train={steps: 1, learning_rate: 1}"])
    card = ModelCard(model_card(job, Subject(False, "CausalLM", None, "AdamW"), {}, [{"tokens": 5, "loss": None}]))
    assert card.data.base_model == "org/base" and r"# a\_b\_ \@c" in card.text
