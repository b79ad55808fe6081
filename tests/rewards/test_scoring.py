"""Rewards on groups of replies: the user's functions in their processes, and the built-in ones."""

import pickle
import re
import shutil
import time
from dataclasses import replace

import psutil
import pytest

from raytrain_app import JobError, load_job
from raytrain_app.rewards import Group, SampledReply, Task, built_in
from raytrain_app.rewards.loading import TaskSummary, load_rewards
from raytrain_app.rewards.scoring import Scorer

MODULE = """
import asyncio, os, subprocess, sys, threading, time
from pathlib import Path
from marks import BONUS

UNPICKLABLE = threading.Lock()
started = []

def seen(prompts, completions, completion_ids, answer, trainer_state, log_extra, log_metric, scale, **others):
    print("noise")
    log_extra("given", [[*each, sorted(others)] for each in zip(prompts, completions, completion_ids)])
    log_metric("step", trainer_state.global_step)
    return [None if right is None else scale * BONUS * len(ids) for right, ids in zip(answer, completion_ids)]

async def together(completions, level):
    started.append(level)
    while len(started) < 2:  # so the calls for two groups must overlap
        await asyncio.sleep(0.01)
    return [None if level[0] == 2 else len(each[0]["content"]) for each in completions]

def failing(completions, how):
    if how[0] == "hang":
        Path("child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        time.sleep(600)
    return eval(how[0])

def slow(completions):
    time.sleep(0.5)
    return [os.getpid()] * len(completions)

def metric(predictions, rows): ...
def blind(prompts): ...
"""


def reply(text, reasoning="", calls=(), ids=None):
    turn = {"role": "assistant", "content": text}
    return SampledReply(ids or [*text.encode(), 2], "stop", text, turn, text, text, turn, reasoning, list(calls))


def group(texts, line=1, prompt="3 + 4?", references=(), **columns):
    task = Task(f"rows.jsonl, line {line}", columns, prompt, references=list(references))
    return Group(task, [reply(text) for text in texts], max_new_tokens=10, step=5)


def job_with(**sections):
    return load_job({"model": {"path": "-"}, "data": {"train": "rows.jsonl"}, **sections})


def loaded(rewards, groups):
    given = job_with(sampling={"rewards": rewards}).sampling.rewards
    return load_rewards("sampling.rewards", given, TaskSummary.of(each.task for each in groups), open_model=None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "mine.py").write_text(MODULE)
    (folder / "marks.py").write_text("BONUS = 10")
    monkeypatch.chdir(folder)
    return folder


def test_functions_get_trls_keywords_for_whole_groups_even_where_their_files_are_missing(folder, monkeypatch, capfd):
    chat = [{"role": "user", "content": "hi"}]
    groups = [group(["7", "six"], answer="7", level=1), group(["a"], 2, chat, answer=None, level=2)]
    groups[0].task.columns["prompt"] = "before the template"
    given = [
        {"function": "mine:seen", "weight": 0.5, "arguments": {"scale": 2}},
        {"function": "mine:together", "messages": True, "timeout": 20},
    ]
    rewards = pickle.loads(pickle.dumps(loaded(given, groups)))
    monkeypatch.chdir(folder.parent)
    shutil.rmtree(folder)
    with Scorer(rewards) as scorer:
        first, second = scorer.score(groups)
    assert first.values == {"seen": [40, 80], "together": [1, 3]} and first.totals == [21, 43]
    assert second.totals == [None] and first.metrics == {"step": 5}
    assert first.extras["given"][0] == ["3 + 4?", "7", [55, 2], ["level"]]
    assert second.extras["given"] == [[chat, [{"role": "assistant", "content": "a"}], [97, 2], ["level"]]]
    printed = capfd.readouterr()
    assert not printed.out and "noise" in printed.err


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("how", "problem"),
    [
        ("hang", "gave no result within 1 s. If it only needs longer"),
        ("[1]", "returned a list of 1 for a group of 2"),
        ("1 / 0", "raised ZeroDivisionError at <string>, line 1 (division by zero)"),
        ("sys.exit(0)", "called sys.exit(0)"),
        ("os._exit(3)", "ended its process, with status 3"),
        ("0.5", "returned 0.5; return a list"),
        ("['1', 2]", "returned '1' for a reply"),
        ("[1, 1e999]", "returned inf for a reply"),
    ],
)
def test_a_failure_names_the_function_and_the_row_and_leaves_no_process(folder, how, problem):
    groups = [group("ab", 1, how="[True, float('nan')]"), group("ab", 2, how=how)]
    with Scorer(loaded([{"function": "mine:failing", "timeout": 1}, "length"], groups)) as scorer:
        assert scorer.score(groups[:1])[0].values["failing"] == [1, None]
        with pytest.raises(JobError, match=re.escape(f"mine:failing failed. For rows.jsonl, line 2, it {problem}")):
            scorer.score(groups)
    if how == "hang":
        child = int((folder / "child").read_text())
        time.sleep(0.2)
        assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


@pytest.mark.release
def test_trls_own_rewards_run_unchanged():
    from trl.rewards import accuracy_reward, think_format_reward

    texts = [r"<think>3 + 4</think> \boxed{7}", r"\boxed{7}", r"<think>hm</think> \boxed{8}"]
    groups = [group(texts, prompt=[{"role": "user", "content": "3 + 4?"}], solution="$7$")]
    with Scorer(loaded(["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward"], groups)) as scorer:
        (scores,) = scorer.score(groups)
    completions = [[each.message] for each in groups[0].replies]
    assert scores.values["accuracy_reward"] == accuracy_reward(completions, ["$7$"] * 3) == [1, 1, 0]
    assert scores.values["think_format_reward"] == think_format_reward(completions) == [1, 0, 1]
    assert scores.extras["answer_parsed"]


@pytest.mark.release
def test_a_slow_function_gets_more_processes(folder):
    groups = [group("a", line) for line in range(24)]
    with Scorer(loaded(["mine:slow"], groups)) as scorer:
        assert len({scores.totals[0] for scores in scorer.score(groups)}) > 1


@pytest.mark.cases(ci=3)
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("absent:correct", "was not found; put the module absent in the working folder"),
        ("mine:absent", "raised AttributeError"),
        ("mine:BONUS", "not to be a function"),
        ("mine:metric", "needs the argument predictions.*completion_ids or level"),
        ("mine:blind", "would never see a reply"),
        ({"function": "mine:slow", "arguments": {"x": 1}}, "has no parameter x"),
        ("exact_match", r"no row has one among its columns \(level\); name the column in data.references"),
        ("tool_calls", "needs chats whose last reply calls a tool"),
        ({"function": "length", "arguments": {"most": 1}}, "has no argument most; use free"),
        ({"function": "format", "arguments": {"pattern": "("}}, "not a regular expression"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_any_reply(folder, reward, message):
    with pytest.raises(JobError, match=message):
        loaded([reward], [group("a", level=1)])


def test_the_built_in_rewards():
    call = {"name": "depth", "arguments": {"bay": "a"}}
    task = Task("row", {}, "sky?", references=["red", "the sky is blue"], calls=[call])
    replies = [
        reply(" the sky is blue\n", "I look up", [call], ids=[1] * 4),
        reply("the sky", calls=[call, call], ids=[1] * 7),
        reply("no", ids=[1] * 10),
    ]
    groups = [Group(task, replies, 10), Group(replace(task, references=[], calls=[]), replies, 10)]
    names = ["exact_match", "rouge", "bleu", "tool_calls", "format", {"function": "length", "arguments": {"free": 4}}]
    with Scorer(loaded([*names, "length"], groups)) as scorer:
        scores, without_answer = scorer.score(groups)
    assert scores.values == {
        "exact_match": [1, 0, 0],
        "rouge": pytest.approx([1, 2 / 3, 0]),
        "bleu": pytest.approx([1, 1, 0]),  # the nearest reference in length is shorter than "the sky"
        "tool_calls": [1, 0, 0],
        "format": [1, 0, 0],
        "length": [0, -0.5, -1],
        "length_2": [-0.4, -0.7, -1],
    }
    assert without_answer.values["exact_match"] == without_answer.values["tool_calls"] == [None] * 3
    assert [built_in.has_format(groups[0], each, pattern="the .*") for each in replies] == [1, 1, 0]


@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [
        ("7", "3 + 4 = 7.", 1),
        ("20", "19 + 1.", 0),
        ("20", r"\boxed{4 \times 5}", 0),
        ("0.5", "It is 1/2", 1),
        ("7", "7 is wrong, so it is 8", 0),
        ("She has 3 * 400 = 1200 of 5.\n#### 1,200", "#### Step 1\nThat makes $1200.", 1),
        (r"\frac{1}{2}", r"So \boxed{0.5}, as 3 shows", 1),
        (r"2\sqrt{2}", r"\boxed{2}", 0),
        ("-3", "#### -3", 1),
        ("7", "no idea", 0),
        ("none", "7", None),
    ],
)
def test_a_number_is_compared_by_its_value(reference, answer, expected):
    asked = group([answer], references=[reference])
    assert built_in.number(asked, asked.replies[0]) == expected


@pytest.mark.release
def test_a_number_that_takes_too_long_is_wrong_and_stops_nothing():
    groups = [group(["7", r"\boxed{9^{9^{9^{9^9}}}}", "it is 7"], references=["7"])]
    with Scorer(loaded([{"function": "number", "timeout": 3}], groups)) as scorer:
        assert scorer.score(groups)[0].totals == [1, 0, 1]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"sampling": {"n": 4, "temperature": 0}}, "at 0, all 4 replies are the same"),
        ({"sampling": {"n": 4, "top_k": 1}}, "at 1, all 4 replies are the same"),
        ({"sampling": {"n": 4, "keep": "best"}}, "chooses by reward"),
        ({"sampling": {"keep": "pair", "rewards": ["number"]}}, "a pair needs two replies"),
        ({"sampling": {"min_reward": 1}}, "keeps every reply"),
        ({"sampling": {"rewards": ["numbr"]}}, r"sampling\.rewards.*number"),
        ({"sampling": {"rewards": [{"weight": 2}]}}, "either a function or a model"),
        ({"sampling": {"rewards": [{"function": "length", "wieght": 2}]}}, "weight"),
        ({"sampling": {"n": 2}, "objective": "reward"}, "generates nothing"),
        ({"eval": {"metrics": ["reward"]}}, "the metric reward needs some"),
        ({"eval": {"metrics": ["pass@2"], "best": "pass@4"}}, "add pass@4 to eval.metrics"),
        ({"eval": {"metrics": ["pass@2"]}, "sampling": {"temperature": 0}}, "needs replies that differ"),
        ({"eval": {"metrics": ["pass@2"]}, "sampling": {"rewards": [{"model": "run"}]}}, "which a reward model can't"),
    ],
)
def test_settings_that_cannot_work_are_refused(sections, message):
    with pytest.raises(JobError, match=message):
        job_with(**sections)
