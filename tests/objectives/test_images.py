"""Preference tuning, reward models and distillation on images, against plain transformers with its processor."""

import json
import shutil
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification

from raytrain_app import JobError, plan
from raytrain_app.api import preview
from raytrain_app.backends.tasks import run_evaluation, start_with_references, start_worker
from raytrain_app.prepare.run import prepare_run
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.training.loop import accumulate_gradients
from tests.objectives.test_classify import stop_after_two_steps
from tests.support import preferences, reference
from tests.support.images import load_vision_language, picture, served_inputs
from tests.support.jobs import LORA, job_dict, one_step, read_lines, spec_of, step_on, train_on
from tests.support.ranks import on_ranks
from tests.tools.check.test_check import checked, failures
from tests.tools.inference.test_predict import predicted
from tests.training.test_image_chats import TOWER, asks, says

# The first two pairs have the same tokens, and differ only in their image.
PAIRS = [
    {"prompt": [asks(0, "what colour?")], "chosen": [says("red")], "rejected": [says("green, or blue")]},
    {"prompt": [asks(1, "what colour?")], "chosen": [says("red")], "rejected": [says("green, or blue")]},
    {"prompt": [asks("the sky?")], "chosen": [says("blue, or green at night")], "rejected": [says("blue")]},
    {
        "prompt": [asks("is ", 2, " or ", 3, " blue?"), says("the first"), asks(4, "and this?")],
        "chosen": [says("no")],
        "rejected": [says("the user asks")],
    },
    {"prompt": [asks(0, "who asks?")], "chosen": [says("the user")], "rejected": [says("the sky")]},
]
VERDICTS = [
    {"prompt": pair["prompt"], "completion": pair["chosen" if number % 2 else "rejected"], "label": number % 2 == 1}
    for number, pair in enumerate(PAIRS)
]
REPLIES = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
SIDES = ("chosen", "rejected")
BATCH = f"train.batch_size={len(PAIRS)}"
release = partial(pytest.param, marks=pytest.mark.release)


@pytest.fixture
def job_of(tiny_with_eyes, tmp_path):
    (tmp_path / "pictures").mkdir()
    for number in range(5):
        picture(number, (40, 30) if number < 2 else None).save(tmp_path / f"pictures/{number}.png")
    return lambda family, rows=PAIRS: job_dict(tmp_path, tiny_with_eyes(family), rows)


@pytest.fixture(scope="module")
def other_than(tiny_with_eyes, tmp_path_factory):
    """`other_than("gemma3")` is the folder of that model with other weights, in its tower too."""

    def save(family):
        folder = shutil.copytree(tiny_with_eyes(family), tmp_path_factory.mktemp("other") / family)
        model, _ = load_vision_language(folder)
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.data *= 1.5 + 0.3 * torch.randn_like(parameter)
        model.save_pretrained(folder)
        return str(folder)

    return cache(save)


def as_tokens(rows, processor, images_in):
    """The rows as the references in `preferences` take them, tokenised by the processor alone."""
    tokenised = []
    for row in rows:
        prompt = preferences.PromptWithImages(served_inputs(processor, row["prompt"], images_in, as_prompt=True))
        tokens = {"prompt_ids": prompt, "label": row.get("label")}
        for side in {"chosen", "rejected", "completion"} & row.keys():
            whole = served_inputs(processor, row["prompt"] + row[side], images_in, as_prompt=False)
            tokens[f"{side}_ids"] = whole.input_ids[0, len(prompt) :].tolist()
        tokenised.append(tokens)
    return tokenised


def distill(model, teacher, rows):
    def log_probabilities(each):
        return torch.cat([row["prompt_ids"].logits_of(each, row["completion_ids"]) for row in rows]).log_softmax(-1)

    return F.kl_div(log_probabilities(model), log_probabilities(teacher), reduction="batchmean", log_target=True)


def scores(model, processor, images_in):
    """Each pair's two scores, of the whole chat as a server renders it."""
    ending = processor.tokenizer("\n", add_special_tokens=False).input_ids
    rows = as_tokens(PAIRS, processor, images_in)
    inputs = [row["prompt_ids"].followed_by(row[f"{side}_ids"] + ending) for row in rows for side in SIDES]
    return torch.cat([model(**each).logits[0] for each in inputs]).double().view(-1, 2)


def with_language_model_trained(model, trains_tower):
    for name, parameter in model.named_parameters():
        is_of_text = name.startswith(("lm_head", "score", "model.language_", "model.text_"))
        parameter.requires_grad = trains_tower or is_of_text
    return model


def step_with_references(spec, host):
    with patch("tests.support.jobs.start_worker", start_with_references):
        return one_step(spec, host)


def assert_step_equals_the_reference(job_of, other_than, tmp_path, kind, family, workers, settings):
    rows = {"kto": VERDICTS, "distill": REPLIES}.get(kind, PAIRS)
    job = job_of(family, rows)
    other_key = {"distill": "teacher", "dpo": "reference", "kto": "reference"}.get(kind)
    names_another = other_key == "teacher" or (other_key and LORA not in settings)
    objective = {"kind": kind, other_key: other_than(family)} if names_another else {"kind": kind}
    steps = step_on(workers, job, f"objective={json.dumps(objective)}", BATCH, *settings, task=step_with_references)

    model, processor = load_vision_language(job["model"]["path"])
    other, _ = load_vision_language(other_than(family) if names_another else job["model"]["path"])
    with_language_model_trained(model, TOWER in settings)
    if LORA in settings:
        reference.with_lora(model, 3, 5, steps[0].adapter)
    tokenised = as_tokens(rows, processor, tmp_path)
    loss = distill if kind == "distill" else getattr(preferences, kind)
    expected_loss, expected = reference.gradients(model, tokenised, loss=lambda model, rows: loss(model, other, rows))
    assert any(each.any() for name, each in expected.items() if "vis" in name) == (TOWER in settings)
    if kind == "kto":
        assert preferences.kto_baseline(model, other, tokenised) > 0.1, "a baseline of 0 would hide its images"
    for step in steps:
        reference.assert_equal(step, expected_loss, expected)
    return steps[0]


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(
    ("kind", "family", "workers", "settings"),
    [
        ("dpo", "qwen3-vl", 1, []),
        ("dpo", "gemma3", 3, [LORA, TOWER, "train.micro_tokens=90"]),
        ("kto", "smolvlm", 1, []),
        ("distill", "gemma3", 1, []),
        release("simpo", "smolvlm", 3, [TOWER, "train.recompute=all"]),
        release("orpo", "gemma3", 1, []),
        release("dpo", "smolvlm", 1, [LORA]),
        release("dpo", "smolvlm", 3, [TOWER]),
        release("dpo", "qwen3-vl", 3, [TOWER]),
        release("kto", "qwen3-vl", 3, [TOWER]),
        release("distill", "qwen3-vl", 3, [LORA, TOWER]),
    ],
)
def test_a_step_equals_the_reference(job_of, other_than, tmp_path, kind, family, workers, settings):
    step = assert_step_equals_the_reference(job_of, other_than, tmp_path, kind, family, workers, settings)
    assert step.shares_prefixes


@pytest.mark.release
@pytest.mark.parametrize(("kind", "family"), [("dpo", "qwen3-vl"), ("simpo", "gemma3"), ("distill", "smolvlm")])
def test_an_unpacked_step_equals_the_reference(job_of, other_than, tmp_path, kind, family):
    with patch("raytrain_app.prepare.model.why_not_packable") as obstacle:
        obstacle.return_value.is_untested = False
        step = assert_step_equals_the_reference(job_of, other_than, tmp_path, kind, family, 3, [])
    assert not step.shares_prefixes


def _images_in_the_tower(spec, host):
    worker = start_worker(spec, host)
    seen = []
    tower = worker.engine.model.model.vision_tower
    tower.register_forward_pre_hook(lambda _, __, inputs: seen.append(len(inputs["pixel_values"])), with_kwargs=True)
    accumulate_gradients(worker, spec.train.take_rows([0, 1, 2]), 1)
    return sum(seen)


@pytest.mark.slow
def test_the_tower_sees_a_pairs_image_once(job_of):
    assert on_ranks(1, _images_in_the_tower, spec_of(job_of("gemma3"), "objective=simpo")) == [2]


@pytest.mark.parametrize(
    ("workers", "settings"),
    [pytest.param(1, [TOWER], marks=pytest.mark.slow), release(3, [LORA, TOWER]), release(3, [])],
)
def test_a_reward_model_trains_exports_and_predicts_as_plain_transformers_does(job_of, tmp_path, workers, settings):
    job = job_of("gemma3")
    own = ["objective=reward", BATCH, "train.steps=2", "train.optimizer={eps: 1e-4}", "export.dtype=fp32", *settings]
    run = train_on(workers, job, *own, f"data.eval={job['data']['train']}")
    load = partial(AutoModelForSequenceClassification.from_pretrained, attn_implementation="eager")
    exported, info = load(run.folder / "model", output_loading_info=True)
    _, processor = load_vision_language(run.folder / "model")
    assert not any(info.values())

    def loss(model, _=None):
        chosen, rejected = scores(model, processor, tmp_path).unbind(1)
        return -F.logsigmoid(chosen - rejected).mean()

    assert run.metrics["eval_loss"] == pytest.approx(loss(exported.eval()).item(), rel=1e-4)
    rows = predicted(run.folder, job["data"]["train"], tmp_path / "out.jsonl", workers=workers)
    found = torch.tensor([[row[f"prediction_{side}"] for side in SIDES] for row in rows]).double()
    torch.testing.assert_close(found, scores(exported, processor, tmp_path), rtol=1e-4, atol=1e-5)
    assert (found[0] - found[1]).abs().min() > 1e-3, "the image makes too little difference to tell"
    if LORA not in settings:
        start = load(job["model"]["path"], num_labels=1).eval()
        source = spec_of(job, *own, "name=start").source
        start.load_state_dict(source.kind.new_head_weights(start, source.seed), strict=False)
        with_language_model_trained(start, TOWER in settings)
        expected = reference.train(start, [None] * 2, [1e-3] * 2, loss=loss, eps=1e-4)
        assert run.losses == pytest.approx([value for value, _ in expected], rel=5e-5)
        assert [line["grad_norm"] for line in run.lines] == pytest.approx([norm for _, norm in expected], rel=1e-4)


@pytest.mark.release
@pytest.mark.parametrize("family", ["smolvlm", "qwen3-vl"])
def test_a_resumed_dpo_run_is_evaluated_and_replies_as_plain_transformers_does(job_of, tmp_path, family):
    job = job_of(family)
    pairs = job["data"]["train"]
    own = ["objective=dpo", BATCH, "train.steps=4", "train.optimizer={eps: 1e-4}", "export.dtype=fp32"]
    own += [f"data.eval={pairs}", "eval={metrics: [exact_match], max_new_tokens: 6}"]
    own += ["model.processor.image_mean=[0.1, 0.2, 0.3]"]
    train_on(1, job, *own, task=stop_after_two_steps)
    run = train_on(3, job, *own)
    assert "Resuming after step 2" in run.notices and "reference model" not in run.notices

    exported, processor = load_vision_language(run.folder / "model")
    model, start = (load_vision_language(job["model"]["path"])[0] for _ in range(2))
    rows = as_tokens(PAIRS, processor, tmp_path)

    def loss(model, rows):
        return preferences.dpo(model, start, rows)

    expected = reference.train(with_language_model_trained(model, False), [rows] * 4, [1e-3] * 4, loss=loss, eps=1e-4)
    assert run.losses == pytest.approx([value for value, _ in expected], rel=5e-5)
    finished = FinishedRun.open(str(run.folder))
    evaluated = prepare_run(finished.job_of_export(["train.precision=fp32"]), finished.folder, print, training=False)
    (evaluation,) = on_ranks(1, run_evaluation, evaluated)
    assert evaluation.metrics["eval_loss"] == pytest.approx(loss(exported, rows).item(), rel=1e-4)

    def reply(messages):
        inputs = served_inputs(processor, messages, tmp_path, as_prompt=True)
        tokens = exported.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
        return processor.decode(tokens, skip_special_tokens=True).strip()

    replies = [reply(pair["prompt"]) for pair in PAIRS]
    assert [each["text"] for each in read_lines(run.folder / "generations.jsonl")] == replies
    assert [row["prediction"] for row in predicted(run.folder, pairs, tmp_path / "out.jsonl")] == replies


def samples_of(job, *settings):
    return [(each["text"], each.get("images", 0)) for each in preview(job, list(settings))["samples"]]


def test_every_way_of_giving_a_pair_its_image_makes_the_same_examples(job_of, tmp_path):
    path, text, sides = "pictures/0.png", "what colour?", {"chosen": "red", "rejected": "green, or blue"}
    question = PAIRS[0]["prompt"]
    rows = [
        PAIRS[0],
        {"prompt": text, **sides, "images": [path]},
        {"question": f"<image>{text}", **sides, "image": path},
        {side: question + PAIRS[0][side] for side in SIDES},
        {"messages": [*question, says("red")], "rejected_response": sides["rejected"]},
        {"input": {"messages": question}, "preferred_output": "red", "non_preferred_output": sides["rejected"]},
        {"conversations": [{"from": "human", "value": f"<image>{text}"}], "images": [path]}
        | {side: {"from": "gpt", "value": value} for side, value in sides.items()},
    ]
    examples = spec_of(job_of("smolvlm", rows), "objective=simpo").train.take_rows(range(len(rows)))
    assert [example.content() for example in examples] == [each.content() for each in examples[:2]] * len(rows)
    assert [bytes(image) for example in examples[:2] for image in example.images] == [
        (tmp_path / path).read_bytes()
    ] * 2
    named = samples_of(
        job_of("smolvlm", [{"prompt": text, **sides, "photo": path}]), "objective=dpo", "data.image=photo"
    )
    assert named == samples_of(job_of("smolvlm", rows[:1]), "objective=dpo")


def test_replies_that_differ_only_in_their_image_are_a_pair(job_of):
    row = {"chosen": [asks(0, "what colour?"), says("red")], "rejected": [asks(1, "what colour?"), says("red")]}
    assert [images for _, images in samples_of(job_of("gemma3", [row]), "objective=dpo")] == [1, 1]


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_truncation_cuts_both_replies_and_never_an_image(job_of, objective):
    long_replies = {"prompt": [asks(0, "what?")], "chosen": "red " * 60, "rejected": "blue " * 60}
    late_image = {"prompt": [asks("what? " * 60, 0)], "chosen": "red", "rejected": "blue"}
    job = job_of("gemma3", [late_image, long_replies])
    samples = preview(job, [f"objective={objective}", "data.max_length=50", "data.overlong=truncate"])["samples"]
    assert [(len(each["input_ids"]), each["images"], each["role"]) for each in samples] == [
        (50, 1, "chosen"),
        (50, 1, "rejected"),
    ]


def test_a_kl_example_has_only_the_images_of_its_prompt(job_of):
    rows = [{"messages": [asks(0, "what?"), says("red"), asks(1, "and this?")], "label": True}] * 2
    spec = spec_of(job_of("gemma3", rows), "objective=kto")
    assert [len(each.images) for each in spec.objective.kl_examples(spec.train.take_rows([0, 1]))] == [1, 1]


def with_processor_settings(folder, tmp_path, **settings):
    copy = shutil.copytree(folder, tmp_path / "changed")
    file = copy / "processor_config.json"
    stored = json.loads(file.read_text())
    file.write_text(json.dumps(stored | {"image_processor": stored["image_processor"] | settings}))
    return copy


@pytest.mark.parametrize(("kind", "key"), [("distill", "teacher"), release("dpo", "reference")])
def test_a_frozen_model_that_would_not_see_the_same_image_is_refused(job_of, tiny, tmp_path, kind, key):
    job = job_of("smolvlm", REPLIES if kind == "distill" else PAIRS) | {"objective": {"kind": kind, key: tiny("llama")}}
    with pytest.raises(JobError, match=rf"^objective\.{key}: .* has no vision tower, so it can't see"):
        spec_of(job)
    job["objective"][key] = str(with_processor_settings(job["model"]["path"], tmp_path, do_image_splitting=False))
    with pytest.raises(JobError, match=r"do_image_splitting is False, .* set model\.processor\.do_image_splitting"):
        spec_of(job)
    assert spec_of(job, "model.processor.do_image_splitting=false").frozen.source.processor


def test_a_reward_model_needs_a_family_that_transformers_can_score_images_with(job_of):
    with pytest.raises(JobError, match=r"^model\.path: transformers has no sequence classifier for idefics3"):
        spec_of(job_of("smolvlm"), "objective=reward")


@pytest.mark.release
@pytest.mark.parametrize("kind", ["dpo", "reward", "distill"])
def test_a_job_with_images_is_planned_and_checked(job_of, other_than, tmp_path, kind):
    job = job_of("gemma3", REPLIES if kind == "distill" else PAIRS)
    job["objective"] = {"kind": kind, "teacher": other_than("gemma3") if kind == "distill" else None}
    frozen, trained = (plan(job, ["train.recompute=none", *more]) for more in ([], [TOWER]))
    assert frozen.trained_parameters < trained.trained_parameters == trained.parameters
    assert frozen.memory_bytes["activations"] < trained.memory_bytes["activations"]
    assert frozen.settings["train.share_prefixes"] and not any("not read" in note for note in frozen.notes)
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    assert not failures(checked(tmp_path / "checks", str(tmp_path / "job.yaml"), TOWER, "parallel.context=1"))


@pytest.mark.slow
def test_a_run_that_began_on_the_text_alone_continues_on_it(job_of):
    rows = [{"prompt": "<image>what colour?", "chosen": "red", "rejected": "blue", "image": "pictures/0.png"}]
    job = job_of("gemma3", rows) | {"objective": "dpo"}
    job["data"]["eval"] = job["data"]["train"]
    with patch("raytrain_app.prepare.run.TOKENISATION", 3):
        began = spec_of(job, "model.vision=none")
    stored = began.job.derived(model={"vision": "auto"})
    with began.folder.claim(stored, began.record):
        pass
    continued = spec_of(job)
    assert continued.record.content == began.record.content and not continued.train.has_images
    assert "<image>" in began.source.tokenizer().decode(continued.train.take([0])[0].input_ids)
