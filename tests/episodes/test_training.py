"""Training on episodes: what each turn follows, what is trained, and that no layout or kill changes either."""

import os
import signal
from functools import partial
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer
from transformers.utils import get_json_schema

from raytrain_app import JobError
from tests.support import environments
from tests.support.agents import Scripted, agent_job, varied_script
from tests.support.commands import wait_until
from tests.support.faults import kept_steps
from tests.support.jobs import reference_for, run_plainly, spec_of, step_on, train_on
from tests.support.online import assert_updates_equal, online_step, reference_updates, rollouts_of, without_timings

ONE_STEP = Scripted(partial(online_step, many_stops=False))


def served_prompts(tokenizer, dialogue):
    """Returns what a server builds for each reply. It hands a client's reasoning to the template under both names."""
    tools = [get_json_schema(environments.Counting().step)]
    messages = [*dialogue.prompt, *dialogue.messages]
    messages = [
        each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each for each in messages
    ]
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    render = partial(tokenizer.apply_chat_template, tools=tools, add_generation_prompt=True, return_dict=False)
    return [render(messages[:at]) for at in turns]


@pytest.mark.cases(fast=0, ci=1)
@pytest.mark.parametrize(("template", "loss"), [("qwen3", "gspo"), ("gptoss", "dapo"), ("llama3_2", "grpo")])
def test_episodes_follow_servings_prompts_and_equal_the_reference(agent_model, tmp_path, template, loss):
    job = agent_job(tmp_path, agent_model(template), loss=loss)
    step = step_on(1, job, "train.micro_tokens=8192", task=ONE_STEP)[0]
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["path"])
    episodes = [episode for group in step.groups for episode in group]
    dialogues = [dialogue for group in step.dialogues for dialogue in group]
    assert set(map(len, episodes)) == {2, 3, 4}
    for episode, dialogue in zip(episodes, dialogues, strict=True):
        assert [prompt for prompt, _ in episode] == served_prompts(tokenizer, dialogue)
        results = [message["content"] for message in dialogue.messages if message["role"] == "tool"]
        assert results == ["1", "3"][: len(episode) - 2]
    assert len({dialogue.prompt[-1]["content"] for dialogue in dialogues}) == 6  # each has a seed of its own
    expected, _ = reference_updates(reference_for(job, step), step, loss)
    assert_updates_equal(step, expected)

    sequences = [prompt + sampled for episode in episodes for prompt, sampled in episode]
    distinct = {hash(tuple(tokens[:end])) for tokens in sequences for end in range(1, len(tokens))}
    assert step.tokens_run == len(distinct)
    on_three = step_on(3, job, task=ONE_STEP)[0]
    assert on_three.groups == step.groups
    assert_updates_equal(on_three, expected)


def with_sharded_weights(spec, host):
    with patch("raytrain_app.generation.workers.SHARE_FOR_WEIGHTS", 0):
        return ONE_STEP(spec, host)


@pytest.mark.slow
def test_ranks_that_run_in_step_join_each_others_passes_while_they_wait(agent_model, tmp_path):
    job = agent_job(tmp_path, agent_model("llama3_2"), group_size=2)
    assert step_on(3, job, task=with_sharded_weights)[0].groups == step_on(1, job, task=ONE_STEP)[0].groups


def dying_in_the_second_step(stream):
    if stream[-2:] == (2, 1):  # after the first turn
        os.kill(os.getpid(), signal.SIGKILL)
    return varied_script(stream)


@pytest.mark.slow
def test_a_kill_in_mid_episode_changes_nothing_and_leaves_no_environment_open(agent_model, tmp_path):
    marks = tmp_path / "marks"
    marks.mkdir()
    job = agent_job(tmp_path, agent_model("qwen3"), [{"prompt": "count", "level": 1, "marks": str(marks)}])
    job["train"]["steps"] = 2
    job["checkpoint"] = {"every": 1}
    expected = train_on(1, job, "name=unbroken", task=Scripted(run_plainly))
    with pytest.raises((EOFError, ConnectionError)):
        train_on(1, job, task=Scripted(run_plainly, dying_in_the_second_step))
    wait_until(lambda: {mark.read_text() for mark in marks.iterdir()} == {"closed"})
    run = train_on(1, job, task=Scripted(run_plainly))
    assert rollouts_of(run.folder) == rollouts_of(expected.folder)
    assert without_timings(run.lines) == without_timings(expected.lines)
    assert run.lines[0]["tools/call_frequency"] > 0

    supervised = {"storage": job["storage"], "model": job["model"], "data": {"train": str(run.folder / "rollouts")}}
    assert sum(spec_of(supervised, "name=sft").train.rows_by_source()) == 6


@pytest.mark.release
def test_an_environment_that_fails_to_reset_saves_the_run_and_names_the_row(agent_model, tmp_path):
    rows = [{"prompt": "count", "level": 1}, {"prompt": "count", "level": -1}]
    job = agent_job(tmp_path, agent_model("llama3_2"), rows)
    job["train"] |= {"batch_size": 1, "steps": 2}
    message = r"Counting failed for .*line 2. As it started, it raised ValueError .*no such level.*Step 1 is saved"
    with pytest.raises(JobError, match=message):
        train_on(2, job, task=Scripted(run_plainly))
    assert kept_steps(tmp_path / "runs/run") == [1]
