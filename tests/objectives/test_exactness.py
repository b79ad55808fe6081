"""Every objective equals its reference in every layout, and across a change of layout."""

import json
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from raytrain_app.backends.tasks import start_worker
from raytrain_app.model.loss import chunked as head
from raytrain_app.parallel.sharding import full_tensor
from raytrain_app.training.loop import accumulate_gradients
from tests.support import methods, preferences, reference
from tests.support.faults import DieAt, StopAfter
from tests.support.jobs import LORA, UNEQUAL, read_lines, run_plainly, spec_of, token_rows, train_on
from tests.support.methods import LAYOUTS, QLORA
from tests.support.models import is_pair, save_model
from tests.support.preferences import BATCH
from tests.support.ranks import on_ranks

STEPS, RATE = 6, 2e-3


@dataclass(frozen=True)
class Case:
    kind: str
    family: str
    settings: dict
    method: tuple = ()
    layouts: tuple = (1, 3, 4)  # two steps on each: a full one and a short one

    def __str__(self):
        method = {0: "full", 1: "lora", 2: "qlora"}[len(self.method)]
        return "-".join(map(str, [self.kind, *self.settings.values(), self.family, method]))


CASES = [
    Case("dpo", "llama", {}),
    Case("dpo", "t5", {"label_smoothing": 0.2, "sft_weight": 0.3}, layouts=(4, 1, 3)),
    Case("dpo", "gemma2", {"loss": "ipo", "beta": 0.5}, (LORA,), (3, 4, 1)),
    Case("dpo", "llama", {"loss": "hinge", "beta": 0.02}, (LORA, QLORA), (4, 3, 1)),
    Case("dpo", "mvp", {}, layouts=(3, 1, 3)),  # unpacked
    Case("simpo", "gpt2", {"beta": 2.0, "sft_weight": 0.1}, layouts=(3, 4, 1)),
    Case("orpo", "phi", {}, layouts=(4, 1, 3)),
    Case("kto", "llama", {"undesirable_weight": 0.5}),
    Case("kto", "t5", {"desirable_weight": 2.0}, (LORA,), (3, 4, 1)),
    Case("reward", "llama-untied", {}),
    Case("reward", "gpt2", {}, (LORA, QLORA), (4, 1, 3)),
    Case("reward", "t5", {}, layouts=(3, 4, 1)),
    Case("reward", "bloom", {}, (LORA,), (3, 1, 3)),  # unpacked
    Case("distill", "llama", {"temperature": 2.0, "sft_weight": 0.25}),
    Case("distill", "flan-t5", {}, (LORA,), (4, 3, 1)),
    Case("distill", "bloom", {"sft_weight": 0.5}, layouts=(3, 1, 3)),  # unpacked
]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """A decoder of another family, whose logits have a soft cap, and an encoder-decoder."""
    return [save_model(tmp_path_factory.mktemp("teacher"), family, seed=1) for family in ("gemma2", "t5")]


def rows_for(kind, family):
    if kind == "distill":
        return token_rows(UNEQUAL[:7], is_pair(family))
    return preferences.verdict_rows() if kind == "kto" else preferences.pair_rows()


def settings_of(case, job, teachers=None):
    teacher = {"teacher": teachers[is_pair(case.family)]} if case.kind == "distill" else {}
    objective = json.dumps({"kind": case.kind, **case.settings, **teacher})
    train = [f"train.batch_size={BATCH}", f"train.steps={STEPS}", f"train.learning_rate={RATE}"]
    return [f"objective={objective}", *train, f"data.eval={job['data']['train']}", "export.dtype=fp32", *case.method]


def _random_parts(spec, host):
    worker = start_worker(spec, host)
    named = worker.engine.model.named_parameters()
    is_random = ("lora_A", "score.", "classification_head.")
    return {name: full_tensor(p, worker.mesh).clone() for name, p in named if any(part in name for part in is_random)}


def plain_start(case, job, settings):
    """The model before training. Only what starts at random is taken from raytrain."""
    path = job["model"]["path"]
    model = methods.dequantized(path) if QLORA in case.method else reference.load(path)
    if case.kind == "reward":
        options = {"num_labels": 1, "attn_implementation": "eager"}
        body, model = model.base_model, AutoModelForSequenceClassification.from_pretrained(path, **options).eval()
        assert not model.base_model.load_state_dict(body.state_dict(), strict=False).missing_keys
    (random_parts,) = on_ranks(1, _random_parts, spec_of(job, *settings))
    if case.method:
        reference.with_lora(model, 3, 5, random_parts)
        model.score.requires_grad_() if case.kind == "reward" else None
    model.load_state_dict(random_parts, strict=False)
    return model


def in_small_chunks(task, spec, host):
    """The head then takes seven targets at a time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "rows_in_a_chunk", lambda *_: 7)
        return task(spec, host)


def in_its_tier(case):
    """CI has the first case of each loss, and `make test-release` has the other families."""
    first = next(
        each for each in CASES if (each.kind, each.settings.get("loss")) == (case.kind, case.settings.get("loss"))
    )
    return pytest.param(case, marks=[] if case is first else [pytest.mark.release])


@pytest.mark.cases(fast=1, ci=5)
@pytest.mark.parametrize("case", list(map(in_its_tier, CASES)), ids=str)
def test_a_run_equals_the_reference_on_one_three_and_four_workers(case, job_for, teachers):
    rows = rows_for(case.kind, case.family)
    job = job_for(case.family, rows=rows)
    settings = settings_of(case, job, teachers)
    model, other = plain_start(case, job, settings), plain_start(case, job, settings).requires_grad_(False)
    if case.kind == "distill":
        other = reference.load(teachers[is_pair(case.family)]).requires_grad_(False)
    notices = ""
    for workers, task in zip(case.layouts, (StopAfter(2), StopAfter(4), run_plainly), strict=True):
        run = train_on(workers, job, *settings, *LAYOUTS[workers], task=partial(in_small_chunks, task))
        notices += run.notices

    def loss(model, rows):
        return getattr(preferences, case.kind)(model, other, rows, **case.settings)

    assert run.metrics["initial_eval_loss"] == pytest.approx(loss(model, rows).item(), rel=1e-5)
    expected = reference.train(model, [rows[:BATCH], rows[BATCH:]] * 3, [RATE] * STEPS, loss=loss)
    assert run.losses == pytest.approx([value for value, _ in expected], rel=5e-5)
    assert [line["grad_norm"] for line in run.lines] == pytest.approx([norm for _, norm in expected], rel=1e-4)
    assert run.losses[4] < 0.998 * run.losses[0], "too little was learned to tell"
    final = pytest.approx(loss(model, rows).item(), rel=1e-4)
    assert run.metrics["eval_loss"] == final
    auto = AutoModelForSequenceClassification if case.kind == "reward" else type(model)
    exported, info = auto.from_pretrained(run.folder / "model", attn_implementation="eager", output_loading_info=True)
    assert not any(info.values()) and loss(exported.eval(), rows).item() == final

    is_packed = 4 in case.layouts
    assert ("Training unpacked" in notices) != is_packed
    assert ("sharing prefixes" in notices) == (is_packed and not is_pair(case.family))
    assert notices.count("the reference model's log-probabilities") == (case.kind in ("dpo", "kto"))
    if case.kind == "kto":
        assert run.metrics["eval_kl"] == pytest.approx(preferences.kto_baseline(model, other, rows), rel=1e-4)
        assert max(line["kl"] for line in run.lines) > 0.1, "a baseline of 0 would hide how it is taken"


@pytest.mark.cases(ci=2)
@pytest.mark.parametrize("kind", ["dpo", "simpo", "orpo", "kto", "reward", "distill"])
def test_a_killed_run_resumes_on_another_number_of_workers(kind, job_for, teachers):
    job = job_for("llama", rows=rows_for(kind, "llama"))
    settings = settings_of(Case(kind, "llama", {}), job, teachers)
    with pytest.raises((EOFError, ConnectionError, AssertionError)):
        train_on(2, job, *settings, "checkpoint.every=2", task=DieAt(3, saved=2))
    resumed, whole = train_on(3, job, *settings), train_on(1, job, *settings, "name=whole")
    assert "Resuming after step 2" in resumed.notices and "reference model" not in resumed.notices
    assert resumed.losses == pytest.approx(whole.losses, rel=5e-5)


def _positions(spec, host):
    """Counts the tokens that the first embedding reads, and the positions that the head sees, in one step."""
    worker, seen = start_worker(spec, host), {"embedded": [], "head": 0}
    encoder = worker.engine.model.get_encoder() if worker.engine.model.config.is_encoder_decoder else None
    table = encoder.embed_tokens if encoder else worker.engine.model.get_input_embeddings()
    table.register_forward_pre_hook(lambda _, inputs: seen["embedded"].append(inputs[0].numel()))
    examples = spec.train.take_rows([0])
    seen["head"] = sum(len(batch.targets) for batch in worker.engine.micro_batches(examples))
    accumulate_gradients(worker, examples, 1)
    return seen


@pytest.mark.parametrize(("family", "tokens"), [("llama", 40 + 4 + 6), ("t5", 40)])
def test_a_pair_computes_its_prompt_once_and_its_head_on_the_replies(job_for, family, tokens):
    job = job_for(family, rows=preferences.pair_rows([(40, 5, 7)]))
    (seen,) = on_ranks(1, _positions, spec_of(job, "objective=simpo", "train.micro_tokens=8"))
    assert (seen["embedded"][0], seen["head"]) == (tokens, 5 + 7)


def test_dropout_is_off_when_replies_are_compared(job_for):
    job = job_for("gpt2", rows=preferences.pair_rows())
    run = train_on(1, job, "objective=dpo", "model.config.resid_pdrop=0.5", "model.lora.dropout=0.5", "train.steps=1")
    (line,) = read_lines(run.folder / "metrics.jsonl")
    assert line["loss"] == pytest.approx(torch.tensor(2).log().item(), abs=1e-6) and line["rewards/accuracies"] == 0
