"""Jobs, rewards and the reference for online objectives. The reference imports nothing of raytrain."""

import statistics
from dataclasses import dataclass
from unittest.mock import patch

import torch

from raytrain_app.backends.tasks import start_worker
from raytrain_app.parallel.sharding import full_tensor
from raytrain_app.training import loop
from raytrain_app.training.batches import batch_source_for
from raytrain_app.training.metrics.history import History
from raytrain_app.training.online.rollouts import Rollouts
from raytrain_app.training.optim.step import Updater
from tests.support import reference
from tests.support.jobs import job_dict, read_lines, wake_adapters

PROMPTS = [
    {"prompt": "what colour is the sky at night", "level": 1},
    {"prompt": "red", "level": 0},  # all its replies get the same reward
    {"prompt": "the user asks the assistant what the answer is, and the answer is blue or green", "level": 3},
]
RATE = 3e-3  # enough for the second update to be clipped
TIMINGS = ("seconds", "_share", "tokens_per_second", "mfu", "peak_memory_bytes")


def grpo_job(folder, model, rows=PROMPTS, **objective):
    """Any of 40 tokens ends a reply, so that replies differ in length."""
    job = job_dict(folder, model, rows)
    job["objective"] = {"kind": "grpo", "rewards": ["tests.support.rewards:by_tokens"], "group_size": 4, **objective}
    job["train"] |= {"batch_size": len(rows), "steps": 1, "learning_rate": RATE}
    job["sampling"] = {"max_new_tokens": 9}
    return job


def with_many_stops(source, learned=None):
    return list(range(2, 331, 8))


def stopping_often():
    return patch("raytrain_app.model.load.source.ModelSource.stop_ids", with_many_stops)


def without_timings(lines):
    return [{name: value for name, value in line.items() if not name.endswith(TIMINGS)} for line in lines]


def rollouts_of(folder):
    return [row for file in sorted(folder.glob("rollouts/*.jsonl")) for row in read_lines(file)]


@dataclass
class Update:
    loss: float
    grad_norm: float
    gradients: dict


@dataclass
class OnlineStep:
    """One rank's view of a step."""

    groups: list  # of episodes, each a list of (prompt, sampled tokens)
    rewards: list
    dialogues: list
    adapter: dict  # before the step
    updates: list
    metrics: dict
    tokens_run: int  # by the backward passes


def online_step(spec, host, many_stops=True):
    worker = start_worker(spec, host)
    if many_stops:
        with stopping_often():
            assert worker.generator
    wake_adapters(worker)
    trained = {name: p for name, p in worker.engine.model.named_parameters() if p.requires_grad}
    adapter = {name: full_tensor(p, worker.mesh).clone() for name, p in trained.items() if "lora_" in name}
    updater = Updater.of(worker)
    updates, scored = [], []
    step, score = updater.step, Rollouts.score

    def recorded_step(*arguments):
        gradients = {name: worker.engine.gradient(name).clone() for name in trained}
        update = step(*arguments)
        updates.append(Update(update.loss, update.grad_norm, gradients))
        return update

    def recorded_score(*arguments):
        scored.extend(score(*arguments))
        return scored

    updater.step = recorded_step
    with worker.resources, patch.object(Rollouts, "score", recorded_score):
        batches = batch_source_for(worker)
        batch = batches.take(1, save=lambda: None)
        tokens_run = sum(each.inputs["input_ids"].numel() for each in batch.micro_batches)
        _, metrics = loop.train_step(worker, batches, batch, updater, History.of(worker.job))
    groups = [
        [[(list(turn.prompt), turn.completion.sampled) for turn in episode.turns] for episode in group.episodes]
        for group in scored
    ]
    dialogues = [[episode.reply.dialogue for episode in group.episodes] for group in scored]
    rewards = [group.scores.totals for group in scored]
    return OnlineStep(groups, rewards, dialogues, adapter, updates, batch.metrics | metrics, tokens_run)


def advantages_of(rewards, scale="group"):
    everything = [reward for group in rewards for reward in group]
    found = []
    for group in rewards:
        deviation = {"group": statistics.stdev(group), "batch": statistics.stdev(everything), "none": 1 - 1e-4}[scale]
        found += [(reward - statistics.mean(group)) / (deviation + 1e-4) for reward in group]
    return found


def text_logits(model, prompt, sampled):
    if model.config.is_encoder_decoder:
        return reference.logits_and_labels(model, {"input_ids": prompt, "labels": sampled})[0]
    return model(input_ids=torch.tensor([prompt + sampled]), use_cache=False).logits[0, len(prompt) - 1 : -1]


def log_probabilities(model, episode, temperature, top_k, logits_of):
    """Each turn is run alone, after its own prompt."""
    found = []
    for prompt, sampled in episode:
        scores = logits_of(model, prompt, sampled).double() / temperature
        drawn = torch.tensor(sampled)[:, None]
        if top_k:
            is_kept = (scores >= scores.topk(top_k).values[:, -1:]).scatter(1, drawn, True)
            scores = scores.masked_fill(~is_kept, -torch.inf)
        found.append(scores.log_softmax(-1).gather(1, drawn)[:, 0])
    return torch.cat(found)


def reference_updates(
    model,
    step,
    loss="dapo",
    beta=0.0,
    updates=1,
    scale_rewards="group",
    clip=(0.2, 0.2),
    sampling=None,
    logits_of=text_logits,
):
    """Each update's loss and gradients, as the papers give them, and the share of tokens that were clipped."""
    sampling = sampling or {}
    episodes = [episode for group in step.groups for episode in group]
    advantages = advantages_of(step.rewards, scale_rewards)
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(named.values(), RATE, weight_decay=0)
    options = (sampling.get("temperature", 1), sampling.get("top_k"), logits_of)
    with torch.no_grad():
        first = [log_probabilities(model, episode, *options) for episode in episodes]
    tokens = sum(map(len, first))
    results, clipped = [], 0
    for _ in range(updates):
        total = 0
        for episode, old, advantage in zip(episodes, first, advantages, strict=True):
            new = log_probabilities(model, episode, *options)
            ratio = (new - old).mean().exp().expand(len(new)) if loss == "gspo" else (new - old).exp()
            limited = ratio.clamp(1 - clip[0], 1 + clip[1])
            terms = -torch.minimum(ratio * advantage, limited * advantage)
            clipped += int((limited * advantage < ratio * advantage).sum())
            if loss == "cispo":
                terms = -ratio.clamp(max=1 + clip[1]).detach() * advantage * new
            terms = terms + beta * ((old - new).exp() - (old - new) - 1) * (new - old).exp()
            by_loss = {"dapo": tokens, "cispo": tokens, "dr_grpo": len(episodes) * sampling.get("max_new_tokens", 9)}
            total = total + terms.sum() / by_loss.get(loss, len(episodes) * len(new))
        gradients = torch.autograd.grad(total, list(named.values()), materialize_grads=True)
        results.append((total.item(), {name: each.clone() for name, each in zip(named, gradients, strict=True)}))
        for parameter, gradient in zip(named.values(), gradients, strict=True):
            parameter.grad = gradient
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        optimizer.step()
    return results, clipped / tokens / updates


def assert_updates_equal(step, expected):
    """Adam's first update turns rounding in a tiny gradient into a whole step, so later updates agree less closely."""
    for number, (update, (loss, gradients)) in enumerate(zip(step.updates, expected, strict=True)):
        tolerance = 2e-3 if number else 1e-4
        assert abs(update.loss - loss) < (1e-4 if number else 1e-5) * max(1, abs(loss))
        assert reference.norm(gradients.values()) > 1e-3
        assert reference.distance(update.gradients, gradients) < tolerance
