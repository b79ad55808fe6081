"""Several replies for each row: scored in `predict`, trained on again, and counted by pass@k."""

import pickle
from itertools import combinations
from statistics import fmean

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from raytrain_app import JobError
from raytrain_app.generation.limits import chat_limit, eval_limit, sampling_limit
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.run.migrations.job_file import with_first_defaults
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.tools.inference.prediction import delete_unneeded_files, write_predictions
from raytrain_app.tools.inference.task import PredictionTask
from tests.objectives.test_reward import SETTINGS, served
from tests.support import templates
from tests.support.images import VISION_LANGUAGE, image_rows
from tests.support.jobs import job_dict, read_lines, spec_of, train_on, write_rows
from tests.support.ranks import on_ranks
from tests.support.templates import TOOLS, assistant, result, user
from tests.tools.inference.conftest import PAIRS
from tests.tools.inference.test_predict import predicted, prepared_for
from tests.training.test_evaluation import evaluated_on

ROWS = [{"q": question, "a": answer} for question, answer in PAIRS.items()]
SAMPLING = ["sampling.n=6", "sampling.temperature=2.2"]


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.jsonl", ROWS)


def written(prepared, output):
    """Writes what the workers have predicted, and returns the rows and the notices."""
    events = []
    count = write_predictions(prepared, Location.of(output), events.append)
    lines = read_lines(output)
    assert count == len(lines)
    return lines, "\n".join(event.text for event in events)


def test_samples_are_scored_and_the_kept_ones_train(fitted, rows, tiny, tmp_path):
    def prepared(*more):
        return prepared_for(fitted, rows, *SAMPLING, "sampling.rewards=[exact_match]", "parallel.workers=1", *more)

    on_two = predicted(fitted, rows, tmp_path / "two.jsonl", *SAMPLING, "eval.batch_size=auto", workers=2)
    first = prepared()
    assert len(first.parts.missing()) == 2
    on_ranks(1, PredictionTask(first.parts, True), first.spec)
    every, notices = written(first, tmp_path / "all.jsonl")
    assert every == [row | {"reward": row["prediction"] == row["a"]} for row in on_two]
    assert [(row["q"], row["sample"]) for row in every] == [(q, sample) for q in PAIRS for sample in range(6)]
    cut = sum(row["prediction_finish"] == "length" for row in every)
    assert f"{cut} of 24 replies" in notices and "cut at 16 tokens" in notices

    whole = [row for row in every if row["prediction_finish"] == "stop" and row["prediction"]]
    right, wrong = ({row["q"] for row in whole if row["reward"] == reward} for reward in (1, 0))
    assert right & wrong and right != wrong
    best, notices = written(prepared("sampling.keep=best"), tmp_path / "best.jsonl")
    assert [(row["prompt"], row["completion"]) for row in best] == [(f"Q: {q}", PAIRS[q]) for q in PAIRS if q in right]
    assert f"Kept the best reply for {len(right)} of 4 rows" in notices
    pairs, _ = written(prepared("sampling.keep=pair"), tmp_path / "pairs.jsonl")
    assert {row["q"] for row in pairs} == right & wrong
    assert all(row["chosen"] == row["origin"]["a"] != row["rejected"] for row in pairs)
    job = job_dict(tmp_path, tiny("llama"), best)
    assert len(spec_of(job).train) == len(best)
    assert len(spec_of(job, "objective=dpo", f"data.train={tmp_path / 'pairs.jsonl'}").train) == 2 * len(pairs)

    tokens = spec_of(job).record.content["data.train"]
    for table in (tmp_path / "best.parquet", tmp_path / "best.xlsx"):
        write_predictions(prepared("sampling.keep=best"), Location.of(table))
        assert spec_of(job, f"data.train={table}").record.content["data.train"] == tokens

    with pytest.raises(JobError, match=r"nothing to train on; .* no reply that reaches sampling\.min_reward"):
        written(prepared("sampling.keep=best", "sampling.min_reward=2"), tmp_path / "none.jsonl")
    assert not (tmp_path / "none.jsonl").exists()
    delete_unneeded_files(first)


def test_a_failing_reward_loses_no_reply(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = tmp_path / "mine.py"
    module.write_text("def share(completions, size):\n    return [len(completions) / each for each in size]")
    rows = write_rows(tmp_path / "rows.jsonl", [{"q": "sky?", "size": 4}, {"no": "question"}, {"q": "grass?"}])
    settings = ["sampling={n: 2, rewards: ['mine:share', length]}", "data.bad_rows=skip", "parallel.workers=1"]
    first = prepared_for(fitted, rows, *settings)
    on_ranks(1, PredictionTask(first.parts, True), first.spec)
    with pytest.raises(JobError, match=r"mine:share failed.*line 3, it raised TypeError at mine.py, line 2.* are kept"):
        written(first, tmp_path / "out.jsonl")
    module.write_text("def share(completions, size):\n    return [each and len(completions) / each for each in size]")
    mended = prepared_for(fitted, rows, *settings)
    assert not mended.parts.missing()
    lines, _ = written(mended, tmp_path / "out.jsonl")
    delete_unneeded_files(mended)
    assert [(row["sample"], row["reward_share"]) for row in lines] == [
        *[(0, 0.5), (1, 0.5)],
        (None, None),
        *[(0, None), (1, None)],
    ]
    assert lines[0]["reward"] == 0.5 + lines[0]["reward_length"] < 0.5


@pytest.mark.release
def test_a_reward_that_fails_in_an_evaluation_saves_the_step(job_for, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = "def late(completions, trainer_state):\n    return [{}]"
    (tmp_path / "mine.py").write_text(function.format("1 / (2 - trainer_state.global_step)"))
    job = job_for("llama", rows=[{"prompt": "sky?", "completion": "blue"}])
    settings = [f"data.eval={job['data']['train']}", "train.steps=3", "sampling.rewards=['mine:late']"]
    settings.append("eval={every: 2, metrics: [reward], best: reward, max_new_tokens: 2}")
    with pytest.raises(JobError, match=r"mine:late failed\. For .*line 1, it raised Zero.* Step 2 is saved"):
        train_on(2, job, *settings)
    (tmp_path / "mine.py").write_text(function.format("trainer_state.global_step"))
    run = train_on(1, job, *settings)
    assert (run.metrics["initial_eval_reward"], run.metrics["eval_reward"]) == (0.5, 3)


@pytest.mark.release
def test_a_kept_reply_to_an_image_trains_with_its_image(tiny_with_eyes, tmp_path):
    image_rows(tmp_path, 2)
    asked = [{"prompt": "what colour?", "completion": "red", "image": "pictures/0.png"}]
    parts = [{"type": "text", "text": "and"}, {"type": "image", "image": "pictures/1.png"}]
    asked.append({"messages": [user(parts), assistant("red")]})
    job = job_dict(tmp_path, tiny_with_eyes(VISION_LANGUAGE[0]), asked)
    run = train_on(1, job, "train={steps: 30, learning_rate: 2e-2}", "eval.max_new_tokens=8").folder
    best = tmp_path / "best.jsonl"
    predicted(run, job["data"]["train"], best, "sampling={rewards: [exact_match], keep: best}")
    given, kept = (spec_of(job, "name=next", *more).train.take([0, 1]) for more in ([], [f"data.train={best}"]))
    assert [(each.content(), each.images) for each in kept] == [(each.content(), each.images) for each in given]
    assert all(each.images for each in kept)


def test_a_reward_model_scores_the_text_of_its_own_template(fitted, rows, tiny, tmp_path):
    pairs = [{"q": question, "chosen": answer, "rejected": "no"} for question, answer in PAIRS.items()]
    judge = train_on(1, job_dict(tmp_path, tiny("llama"), pairs), *SETTINGS, "data.prompt=Judge: {q}").folder
    mixed = write_rows(tmp_path / "mixed.jsonl", [*ROWS, {"messages": [user("Q: sky?")]}])
    *lines, chat = predicted(fitted, mixed, tmp_path / "out.jsonl", f"sampling.rewards=[{{model: {judge}, weight: 2}}]")
    model = AutoModelForSequenceClassification.from_pretrained(judge / "model")
    tokenizer = AutoTokenizer.from_pretrained(judge / "model")
    expected = [2 * served(model, tokenizer, f"Judge: {row['q']}", row["prediction"]) for row in lines]
    assert [row["reward"] for row in lines] == pytest.approx(expected, abs=1e-4)
    turns = [{"role": "system", "content": "be brief"}, user("Q: sky?"), assistant("blue")]
    score = model(tokenizer.apply_chat_template(turns, return_tensors="pt").input_ids).logits.item()
    assert chat["reward"] == pytest.approx(2 * score, abs=1e-4)
    prepared = prepared_for(fitted, rows, f"sampling.rewards=[{{model: {judge}}}]")
    assert pickle.loads(pickle.dumps(prepared)).scoring  # as torchrun's ranks get it
    with pytest.raises(JobError, match="trained with sft; name a run with objective: reward"):
        prepared_for(fitted, rows, f"sampling.rewards=[{{model: {fitted}}}]")


def test_pass_at_k_is_the_share_of_all_k_samples_that_have_a_right_one(fitted, rows):
    run = FinishedRun.open(str(fitted))
    settings = [f"data.eval={rows}", *SAMPLING]
    plain = evaluated_on(1, run, *settings, "eval.metrics=[pass@1, pass@3]")
    rewards = "sampling.rewards=[{function: exact_match, weight: 3}, length]"
    rewarded = evaluated_on(2, run, *settings, "eval.metrics=[pass@3, reward]", rewards)
    hits = [each.text in each.references for each in plain.generations]
    assert [each.right for each in plain.generations] == hits
    for k in (1, 3):
        expected = 100 * fmean(any(drawn) for at in range(0, 24, 6) for drawn in combinations(hits[at : at + 6], k))
        assert 0 < expected < 100 and plain.metrics[f"eval_pass@{k}"] == pytest.approx(expected)
    assert rewarded.metrics["eval_pass@3"] == plain.metrics["eval_pass@3"]
    greedy, samples = rewarded.generations[:4], rewarded.generations[4:]
    assert [each.text for each in samples] == [each.text for each in plain.generations]
    tokenizer = AutoTokenizer.from_pretrained(fitted / "model")
    expected = [3 - (len(tokenizer.encode(answer)) + 1) / 16 for answer in PAIRS.values()]
    assert [each.reward for each in greedy] == expected and rewarded.metrics["eval_reward"] == fmean(expected)


@pytest.mark.release
def test_pass_at_k_can_choose_the_best_checkpoint(job_for):
    job = job_for("llama", rows=[{"prompt": "sky?", "completion": "blue"}])
    evaluation = "eval={every: 10, metrics: [pass@2], best: pass@2, max_new_tokens: 4}"
    run = train_on(1, job, f"data.eval={job['data']['train']}", evaluation, "train={steps: 30, learning_rate: 2e-2}")
    assert (run.metrics["initial_eval_pass@2"], run.metrics["eval_pass@2"]) == (0, 100)
    assert run.metrics["exported_step"] == next(line["step"] for line in run.lines if line.get("eval_pass@2") == 100)
    assert "2 of 2 replies were cut at 4 tokens" in run.notices


def test_the_limit_on_a_reply_follows_the_data(job_for, tmp_path):
    def exchange(tokens):
        return [user("sky?"), assistant("7" * tokens)]

    job = job_for("llama", rows=[{"messages": exchange(50) + exchange(99)}, {"messages": exchange(3)}])
    short = write_rows(tmp_path / "short.jsonl", [{"messages": exchange(3)}])
    trained = train_on(1, job, "data.max_length=512", "train={steps: 4, learning_rate: 2e-2}")
    run = FinishedRun.open(str(trained.folder))
    (row,) = predicted(trained.folder, short, tmp_path / "out.jsonl")
    assert (row["prediction"], row["prediction_finish"]) == ("7" * 150, "length")
    (generation,) = evaluated_on(1, run, f"data.eval={short}", "eval.metrics=[exact_match]").generations
    assert (generation.text, generation.finish) == ("7" * 150, "length")

    assert LocalModel(run).max_new_tokens == 150

    def limits(job, longest=run.record.longest_reply):
        return [limit(job, longest) for limit in (eval_limit, sampling_limit, chat_limit)]

    assert limits(run.job, 4) == [128, 128, 1024] and limits(run.job, 1000) == [1500] * 3
    assert limits(run.job_for_questions(["eval.max_new_tokens=9"])) == [9, 9, 1024]
    assert limits(run.job_for_questions(["eval.max_new_tokens=9", "sampling.max_new_tokens=5"])) == [9, 5, 5]
    assert limits(with_first_defaults(run.job, first_format=2, tokenisation=3))[0] == 128


def test_every_turn_that_tool_calls_scores_is_saved(tmp_path):
    model = templates.save_model_for(tmp_path / "model", "qwen3")
    calls = [assistant("", ports=["north"]), result("3 m"), assistant("", ports=["south"]), result("4 m")]
    job = job_dict(
        tmp_path, str(model), [{"messages": [user("depths?"), *calls, assistant("3 and 4")], "tools": TOOLS}]
    )
    evaluation = [f"data.eval={job['data']['train']}", "eval={metrics: [tool_calls], max_new_tokens: 2}"]
    run = train_on(1, job, *evaluation, "train.steps=1", "data.max_length=2000")
    last, north, south = read_lines(run.folder / "generations.jsonl")
    assert last["references"] == ["3 and 4"] and "north" in north["references"][0] and "south" in south["references"][0]
    assert ("right" in last, north["right"], south["right"]) == (False, False, False)
    assert "3 m" in south["prompt"] and "3 m" not in north["prompt"]
