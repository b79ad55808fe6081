"""The checks of `sampling.server`. Unlike the others, they load the job's own model, as the server has."""

import os
from contextlib import closing
from dataclasses import replace

import torch

from raytrain_app.backends.tasks import start_worker
from raytrain_app.config.schema.job import Job
from raytrain_app.errors import JobError
from raytrain_app.generation import Prompt, ReplyRequest
from raytrain_app.generation.server import ServerError
from raytrain_app.generation.server.generator import ServerGenerator
from raytrain_app.model.loss.distribution import UNCHANGED
from raytrain_app.prepare.model import can_pack_with
from raytrain_app.prepare.online.server import check_server
from raytrain_app.prepare.pipeline import open_model
from raytrain_app.reporting.events import Notice
from raytrain_app.tools.check.results import Check
from raytrain_app.training.server.agreement import measure_agreement
from raytrain_app.training.server.link import ServerLink
from raytrain_app.training.spec import RunSpec
from raytrain_app.training.worker import Host, QuietHost

_NAMES = ("server weights", "server tokens", "server scores")
_NEW_TOKENS = 6
_SEEDS = 4


def spec_for_server(job: Job, miniature: RunSpec) -> RunSpec:
    """Returns the miniature job with the user's model and server, and nothing to train."""
    model = open_model(job, None, needs_frozen_model=False)
    check_server(model.job, model.source, training=False)
    if model.tokenizer is None:
        raise JobError("model.path: sampling needs a tokenizer, and the model has none; add its files.")
    sampling = {"server": job.sampling.server, "server_folder": job.sampling.server_folder or job.storage}
    changed = miniature.job.derived(model=model.job.model, sampling=sampling)
    packed = can_pack_with(job.parallel, model.source, None, lambda _: None)
    return replace(miniature, job=changed, source=model.source, packed=packed, train=None, frozen=None, stop_ids=())


@torch.no_grad()
def run_server_checks(spec: RunSpec, host: Host) -> list[Check]:
    """Runs the checks until one fails. Every rank calls this, and gets the same results."""
    worker = start_worker(spec, QuietHost(host))
    if worker.is_rank_zero:
        host.report(Notice("Checking the server"))
    done = []
    with closing(ServerLink(worker, owner=f"check {spec.job.sampling.server}")) as link:
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ:  # the same manifest may have only just created the server
                link.wait()
            link.send()
            sent = "an adapter" if link.sends_an_adapter else "the whole model"
            done.append(Check(_NAMES[0], True, f"it loaded a canary and then {sent}, and each took effect"))
            done.append(_check_tokens(link.generator, link.prompts[-1]))
            difference = measure_agreement(worker, link.generator, link.prompts)
            detail = f"its log-probabilities are {difference:.1e} from the workers', on average"
            done.append(Check(_NAMES[2], True, detail, figures={"log_probability_error": difference}))
        except ServerError as error:
            problem = str(error).removeprefix("sampling.server: ").rstrip(".")
            done.append(Check(_NAMES[len(done)], False, problem, "Mend that, and check again."))
    return done


def _check_tokens(generator: ServerGenerator, prompt: Prompt) -> Check:
    """Sends one request at a time, since rounding in another batch could change a reply."""
    endless = replace(generator, settings=replace(generator.settings, stop_ids=[]))
    requests = [ReplyRequest(prompt, _NEW_TOKENS, (seed,)) for seed in range(_SEEDS)]
    replies = [tuple(endless.generate([request], UNCHANGED)[0].tokens) for request in [*requests, requests[-1]]]
    stopping = replace(generator, settings=replace(generator.settings, stop_ids=[replies[-1][0]]))
    (stopped,) = stopping.generate(requests[-1:], UNCHANGED)
    facts = {
        "a seed gives the same reply again": replies[-1] == replies[-2],
        "other seeds give other replies": len(set(replies)) > 1,
        "a stop token ends a reply": stopped.stop_token is not None,
    }
    detail = ", ".join(fact if holds else f"it is false that {fact}" for fact, holds in facts.items())
    advice = "Check again while nothing else uses the server; if this stays, its replies can't be reproduced."
    return Check.of(_NAMES[1], all(facts.values()), f"token ids come back as sent, {detail}", advice)
