"""Opens a job's tools and environment, and checks that its model and template can play episodes with them."""

from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from transformers import PretrainedConfig

from raytrain_app.config.schema.job import Job
from raytrain_app.data.chat.omissions import refuse_omitted_tools
from raytrain_app.data.chat.replies.response_template import SampleReplies
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import Example
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.data.tokenize.encoder import RowEncoder
from raytrain_app.episodes import EpisodeError
from raytrain_app.episodes.agent import Agent
from raytrain_app.episodes.environments.runner import AgentCode
from raytrain_app.errors import JobError
from raytrain_app.prepare.data import length_limits
from raytrain_app.rewards.processes import Failed, FunctionProcess
from raytrain_app.rewards.stored_tasks import task_from_json


def open_agent(
    job: Job, config: PretrainedConfig, encoder: RowEncoder, datasets: Collection[Examples] = ()
) -> Agent | None:
    """Returns None unless the job has tools or an environment."""
    settings = job.online
    if not (settings and settings.has_episodes):
        return None
    key = "objective.environment" if settings.environment else "objective.tools"
    renderer = encoder.renderer
    if encoder.example_class is not Example:
        raise JobError(f"{key}: only a decoder plays episodes; give one as model.path.")
    if renderer is None:
        raise JobError(f"{key}: an episode is a chat, and the model has no template; set data.chat_template: chatml.")
    if any(examples.has_images for examples in datasets):
        raise JobError(f"{key}: an episode holds only text; set model.vision: none to leave the images out.")

    title = f"{key}: {settings.environment or ', '.join(settings.tools)}"
    tools = tuple(settings.tools)
    code = AgentCode(tools, settings.environment, str(Path.cwd()), settings.max_tool_output, job.has_reward_functions)
    try:
        with closing(FunctionProcess(code.load_for_inspection)) as process:
            ((_, interface),) = process.map([None], settings.tool_timeout)
    except Failed as failure:
        raise EpisodeError(f"{title} failed. As it was loaded, it {failure.problem}.") from None

    samples = SampleReplies(renderer.template, encoder.vocabulary)
    own_template = getattr(encoder.vocabulary.tokenizer, "response_template", None)
    response_template = (
        samples.served_template(own_template, bool(job.data.chat_template)) or samples.channel_template()
    )
    if interface.schemas:
        try:
            refuse_omitted_tools(renderer.template, interface.schemas)
        except UnfitJob as error:
            raise JobError(f"{key}: {error}") from None
        if "tool_calls" not in (response_template or {}).get("fields", ()):
            raise JobError(
                f"{key}: the tool calls of this chat template can't be parsed; add a response_template to the "
                "model's tokenizer_config.json, or set data.chat_template: chatml."
            )
    agent = Agent(
        code=replace(code, sources=interface.sources),
        title=title,
        schemas=interface.schemas,
        has_reward=interface.has_reward,
        responds=interface.responds,
        encoder=encoder,
        response_template=response_template,
        call_opener=samples.call_opener,
        max_turns=settings.max_turns,
        max_length=length_limits(job.data, config).max_length,
        timeout=settings.tool_timeout,
    )
    for examples in datasets:
        _check_longest_prompt(agent, examples)
    return agent


def _check_longest_prompt(agent: Agent, examples: Examples) -> None:
    """The token cache has each prompt without the tools."""
    (example,) = examples.take([int(examples.lengths().argmax())])
    assert example.task
    task = task_from_json(example.task, example.place or "the longest row")
    try:
        tokens = len(agent.prompt(task.messages, agent.schemas or None, task.template_arguments))
    except BadRow as error:
        raise JobError(f"{task.place}: {error}") from None
    if tokens >= agent.max_length:
        raise JobError(
            f"{task.place}: with the tools, its prompt has {tokens:,} tokens, which leaves no room to reply within "
            f"data.max_length of {agent.max_length:,}; shorten or remove the row, or raise the limit."
        )
