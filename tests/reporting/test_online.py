"""What a user sees of a GRPO job: its preview, report, card, trackers, and the commands that look after its run."""

import json
import os
import shutil
import time
from statistics import fmean

import pytest
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from typer.testing import CliRunner

from raytrain_app import load_job
from raytrain_app.cli.main import app
from raytrain_app.reporting.online.learning import lack_of_learning
from raytrain_app.reporting.page.writing import write_report
from raytrain_app.reporting.trackers import tracking
from raytrain_app.run.folder import RunFolder
from raytrain_app.storage.location import Location
from tests.support import environments
from tests.support.agents import ENVIRONMENTS, Scripted, agent_job, calling, save_agent_model
from tests.support.commands import write_job
from tests.support.faults import StopAfter
from tests.support.jobs import job_dict, read_lines, run_plainly, token_rows, train_on, write_rows
from tests.support.models import tiny_tokenizer
from tests.support.online import PROMPTS, grpo_job, rollouts_of
from tests.support.pages import MARKUP, Page

REWARDS = [f"tests.support.rewards:{name}" for name in ("by_tokens", "brief", "inapplicable")]
SHOWN_STEPS = [1, 2, 4, 5, 7, 8]


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def page_of(folder):
    return Page(folder / write_report([str(folder)], None).name)


def samples_on(page):
    return "|" + page.part("Best and worst samples", "Data")


def shown_steps(page):
    return [int(text[5:]) for text in samples_on(page).split("|") if text.startswith("Step ")]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    rows = [row | {"prompt": f"{row['prompt']} {MARKUP}"} for row in PROMPTS[::2]]
    job = grpo_job(tmp_path_factory.mktemp("shown"), tiny("llama"), rows, rewards=REWARDS, beta=0.1, updates=2)
    job["data"]["eval"] = job["data"]["train"]
    job["train"]["steps"] = 8
    job["sampling"]["max_new_tokens"] = 4
    return job, train_on(1, job)


@pytest.fixture
def copied(trained, tmp_path):
    return shutil.copytree(trained[1].folder, tmp_path / "runs/run")


@pytest.fixture(scope="module")
def agent_model(tmp_path_factory):
    return save_agent_model(tmp_path_factory.mktemp("agent"), "qwen3")


def test_the_page_and_the_card_show_rewards_samples_and_stages_but_no_loss(trained):
    _, run = trained
    page = Page(run.folder / "report.html")
    titles = page.chart_titles()
    assert titles[:3] == ["Training reward", "Training reward: by_tokens", "Training reward: brief"]
    for word in ("length", "cut short", "Entropy", "without an advantage", "KL", "clipped"):
        assert any(word in title for title in titles), word
    rewards = [line["reward"] for line in run.lines]
    heights = [y for _, y in page.curves()[0]]
    drawn, real = ([(each - min(all_)) / (max(all_) - min(all_)) for each in all_] for all_ in (heights, rewards))
    assert [1 - each for each in drawn] == pytest.approx(real, abs=0.01)

    assert shown_steps(page) == SHOWN_STEPS
    for step, section in zip(SHOWN_STEPS, samples_on(page).split("|Step ")[1:], strict=True):
        rows = [row for row in rollouts_of(run.folder) if row["step"] == step]
        for label, pick in (("Best", max), ("Worst", min)):
            row = pick(rows, key=lambda row: row["reward"])
            assert f"{label}: reward {row['reward']:.4g}|· by_tokens {row['reward_by_tokens']:.4g}" in section
    assert MARKUP in page.text and not {"script", "img"} & {tag for tag, _ in page.tags}

    seconds = sum(line["seconds"] for line in run.lines)
    shares = {name: sum(line[f"{name}_seconds"] for line in run.lines) / seconds for name in ("sampling", "rewards")}
    for name, share in (shares | {"training": 1 - sum(shares.values())}).items():
        assert run.metrics[f"{name}_share"] == pytest.approx(share) and f"{name} {share:.1%}" in page.text
    assert run.metrics["reward"] == rewards[-1]

    card = (run.folder / "model/README.md").read_text()
    trend = f"{fmean(rewards[:2]):.4g} (steps 1 to 2) → {fmean(rewards[-2:]):.4g} (steps 7 to 8)"
    assert f"Training reward|{trend}" in page.text and f"Training reward | {trend}" in card
    assert "Reward: inapplicable|none|none|" in page.text
    assert "loss" not in "".join(titles) and not any(
        text in page.text + card for text in ("Last loss", "not finite", "nan")
    )


def test_samples_that_are_missing_cut_short_or_edited_leave_the_others_on_the_page(copied):
    files = sorted(copied.glob("rollouts/*"))
    (row, *_) = read_lines(files[0])
    edits = [{"reward": "high"}, {"reward": float("nan")}, {"completion": [{"tool_calls": 3}]}, {"prompt": None}]
    kept = row | {"reward": 77, "reward_note": 10**400, "completion": [{"role": "assistant", "content": [{"type": 1}]}]}
    lines = ["[" * 9999, "7", *(json.dumps(row | edit) for edit in edits), json.dumps(kept), json.dumps(row)[:40]]
    files[0].write_bytes(b"\xff\n" + "\r\n".join(lines).encode())
    files[1].write_text("")
    files[2].unlink()
    files[3].write_text("{}\n")
    shutil.copy(files[4], copied / "rollouts/step-000009.jsonl")  # of a step that was never recorded
    page = page_of(copied)
    assert shown_steps(page) == [1, 5, 6, 7, 8] and "First: reward 77" in page.text
    shutil.rmtree(copied / "rollouts")
    (copied / "rollouts").write_text("mine")
    assert "Best and worst" not in page_of(copied).text


@pytest.mark.slow
def test_a_report_reads_a_few_of_the_samples_in_object_storage(copied, s3, tmp_path, monkeypatch):
    for file in copied.rglob("*"):
        if file.is_file() and file.suffix in (".yaml", ".json", ".jsonl"):
            Location.of(s3(f"run/{file.relative_to(copied)}")).upload(file)
    read, read_with = [], Location.read_with
    monkeypatch.setattr(Location, "read_with", lambda file, how: read.append(file.name) or read_with(file, how))
    write_report([s3("run")], str(tmp_path / "page.html"))
    assert shown_steps(Page(tmp_path / "page.html")) == SHOWN_STEPS
    assert [name for name in read if name.startswith("step-")] == [f"step-{step:06}.jsonl" for step in SHOWN_STEPS]


def test_a_run_that_learned_nothing_says_so_first_beside_runs_of_other_kinds(trained, copied, tmp_path):
    job, _ = trained
    idle = job | {"name": "idle", "storage": str(copied.parent)}
    idle["objective"] = job["objective"] | {"rewards": [REWARDS[2]]}
    idle = train_on(1, idle, task=StopAfter(2))
    plain = train_on(1, job_dict(tmp_path, job["model"]["path"], token_rows()), "name=plain")
    write_report([str(copied), str(idle.folder), str(plain.folder)], str(tmp_path / "all.html"))
    top, _, rest = Page(tmp_path / "all.html").text.partition("|Before and after|")
    assert "|idle|:|This run has learned nothing: in 2 steps" in top and "Every reward is None" in top
    assert top.count("learned nothing") == 1 and f"Last loss|{plain.losses[-1]:.4g}|" in rest

    header, *rows = command("runs", copied.parent).stdout.splitlines()
    loss, reward, end = (header.index(name) for name in ("LAST LOSS", "LAST REWARD", "TOKENS/S"))
    assert [(row[loss:reward].strip(), row[reward:end].strip()) for row in rows] == [
        ("", "none"),
        (f"{plain.losses[-1]:.4g}", ""),
        ("", f"{trained[1].metrics['reward']:.4g}"),
    ]
    assert "LOSS" not in command("runs", copied).stdout
    assert command("logs", copied).stdout.startswith(f"step 1  reward {trained[1].lines[0]['reward']:.4g}\n")


@pytest.mark.parametrize(
    ("rewards", "idle", "evaluated", "said"),
    [
        (range(30), 10, (0, 1), "learned nothing since step 20: in the last 10 steps"),
        (range(30), 9, (0, 1), None),
        (range(30), 0, (0.5, 0.5), "held-out reward went from 0.5 to 0.5"),
        (range(20, 0, -1), 0, (None, None), "training reward went from 18 to 3"),
        (range(19, 0, -1), 0, (None, None), None),
        (range(30), 0, (0.5, None), None),
    ],
)
def test_a_run_that_has_stalled_or_gained_nothing_is_told_from_one_that_learns(rewards, idle, evaluated, said):
    shares = [0.5] * (len(rewards) - idle) + [1.0] * idle
    lines = [{"reward": reward, "frac_reward_zero_std": share} for reward, share in zip(rewards, shares, strict=True)]
    warning = lack_of_learning(lines, *({"eval_reward": value} for value in evaluated))
    assert said in warning if said else warning is None


def with_failures(stream):
    """By its sample's number, an episode calls a tool, calls one that does not exist, or crashes its environment."""
    _, _, sample, _, turn = stream
    if turn:
        return {"role": "assistant", "content": "done <b>", "reasoning_content": "so it is"}
    return [calling("step", by=7), calling("jump"), calling("crash")][sample]


@pytest.mark.slow
def test_episodes_are_shown_as_chats_with_their_failures(agent_model, tmp_path):
    job = agent_job(tmp_path, agent_model, PROMPTS[:1], environment=f"{ENVIRONMENTS}:Fragile")
    job["data"]["eval"] = job["data"]["train"]
    run = train_on(1, job, task=Scripted(run_plainly, with_failures))
    page = Page(run.folder / "report.html")
    samples, evaluation = samples_on(page), page.part("Replies", "Best and worst samples")
    scores = page.part("Before and after", "Replies")
    assert all(title in scores for title in ("Turns per episode", "calls that failed", "Episodes that broke"))
    assert "1 episode broke, since the environment" in samples and "1 turn · 1 failed tool call · broken" in samples
    chat = "assistant|step(by=7)|tool: step|7|assistant|so it is|done <b>|user|Sure?|assistant"
    assert chat in samples and chat in evaluation
    assert f"|reward {run.metrics['eval_reward']:.4g}|" in evaluation
    assert chat in evaluation.partition("|Before training|")[2].partition("|After training|")[0]


def test_clean_keeps_the_samples_that_are_shown_edited_or_trained_on(copied):
    def steps():
        return [int(file.stem[5:]) for file in sorted(copied.glob("rollouts/step-*"))]

    (copied / "rollouts/notes.jsonl").write_text("mine")
    later = time.time() + 60
    os.utime(copied / "rollouts/step-000003.jsonl", (later, later))
    stage = {"name": "next", "storage": str(copied.parent), "model": {"path": "org/base"}}
    stage = load_job(stage | {"data": {"train": str(copied / "rollouts/step-*.jsonl")}})
    RunFolder.of(stage).store(stage, RunFolder.find(str(copied))[2])
    assert "reads it" in command("clean", copied, "--yes").stderr and len(steps()) == 8

    shutil.rmtree(copied.parent / "next")
    (copied / "result.json").rename(copied / "away.json")
    assert "samples" not in command("clean", copied, "--yes").stdout
    (copied / "away.json").rename(copied / "result.json")
    before = page_of(copied).text
    assert "the samples of 1 step " in command("clean", copied).stdout and len(steps()) == 8
    command("clean", copied, "--yes")
    assert steps() == sorted([3, *SHOWN_STEPS]) and (copied / "rollouts/notes.jsonl").exists()
    (copied / "rollouts/step-000003.jsonl").unlink()
    assert page_of(copied).text == before and "nothing to delete" in command("clean", copied).stdout


@pytest.mark.release
def test_a_fresh_run_replaces_the_samples_and_keeps_other_files(trained, copied):
    (copied / "rollouts/notes.jsonl").write_text("")
    run = train_on(1, trained[0], f"storage={copied.parent}", "train.steps=2", "objective.group_size=2", fresh=True)
    assert [row["step"] for row in rollouts_of(run.folder)] == [1] * 4 + [2] * 4
    assert (copied / "rollouts/notes.jsonl").exists() and shown_steps(Page(copied / "report.html")) == [1, 2]


@pytest.mark.release
def test_mlflow_gets_whole_steps_under_names_that_it_takes(trained, copied, tmp_path, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    logged = {"length (chars)": 1, "/a//../b/": 2, "x" * 600: 3}
    write_rows(copied / "metrics.jsonl", [trained[1].lines[0] | logged | {"step": step} for step in range(1, 41)])
    job = load_job(trained[0], [f"storage={copied.parent}", "report.trackers=[mlflow]"])
    said, sizes, log_batch = [], [], MlflowClient.log_batch

    def counting(client, run, metrics=(), **others):
        sizes.append(len(metrics))
        return log_batch(client, run, metrics, **others)

    monkeypatch.setattr(MlflowClient, "log_batch", counting)
    with tracking(job, RunFolder.of(job), said.append):
        pass
    client = MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name(job.report.project).experiment_id])
    assert said == [] and max(sizes) <= 1000 < sum(sizes)
    assert len(client.get_metric_history(run.info.run_id, "rewards/brief/mean")) == 40
    assert [run.data.metrics[name] for name in ("length _chars_", "_/a/_/_/b/_", "x" * 240)] == [1, 2, 3]
    assert "rewards/inapplicable/mean" not in run.data.metrics and run.data.params["sampling.max_new_tokens"] == "4"


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_data_shows_prompts_right_answers_and_the_rewards_but_no_targets(tiny, tmp_path, family):
    rows = [{"question": "the sky?", "answer": "blue"}, {"question": "what colour is grass?", "answer": "green"}]
    rewards = ["exact_match", REWARDS[2]] if family == "llama" else ["exact_match"]
    job = write_job(tmp_path / "job.yaml", grpo_job(tmp_path, tiny(family), rows, rewards=rewards))
    if family == "llama":
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
        prompts = tiny_tokenizer().apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    else:
        prompts = AutoTokenizer.from_pretrained(tiny(family))([row["question"] for row in rows]).input_ids
    lengths = list(map(len, prompts))
    described = json.loads(command("data", job, "--json").stdout)
    assert [described[key] for key in ("tokens", "target_tokens", "longest")] == [sum(lengths), 0, max(lengths)]
    assert described["histogram"][0]["from"] == min(lengths)
    samples = [(each["input_ids"], each["target_text"], each["references"]) for each in described["samples"]]
    assert samples == [(prompt, "", [row["answer"]]) for prompt, row in zip(prompts, rows, strict=True)]

    shown = command("data", job)
    assert f"train: 2 prompts, {sum(lengths)} tokens (" in shown.stderr and "Right answer: green" in shown.stdout
    assert "⟦" not in shown.stdout and "target" not in shown.stdout
    words = " ".join(shown.stdout.split())
    other = " inapplicable does not apply" if family == "llama" else ""
    assert words.endswith(f"own answer: blue exact_match 1{other} A wrong reply: I do not know. exact_match 0{other}")


def test_data_shows_an_episodes_first_prompt_with_its_tools(agent_model, tmp_path):
    job = agent_job(tmp_path, agent_model, environment=None, tools=[f"{ENVIRONMENTS}:add"], rewards=REWARDS[:1])
    chat = [{"role": "user", "content": "count"}]
    tools = [get_json_schema(environments.add)]
    tokenizer = AutoTokenizer.from_pretrained(agent_model)
    served = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True, return_dict=False)
    shown = command("data", write_job(tmp_path / "job.yaml", job)).stdout
    assert f"as the model gets it ({len(served):,} tokens)\n{tokenizer.decode(served)}\n" in shown
    assert "A wrong reply" in shown and "own answer" not in shown
