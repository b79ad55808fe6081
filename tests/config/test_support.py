"""Every crossing of an objective, a model, an input and a device is either trained on or refused."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from raytrain_app import JobError, plan
from raytrain_app.config import support
from raytrain_app.config.registry import OBJECTIVES
from raytrain_app.config.support import Combination
from raytrain_app.prepare.used_model.finished import FinishedRun
from tests.support.images import image_rows
from tests.support.jobs import job_dict, spec_of, train_on

FAMILIES = {
    support.DECODER: "llama",
    support.ENCODER_DECODER: "t5",
    support.VISION_LANGUAGE: "gemma3",
    support.ENCODER: "bert",
    support.IMAGE_MODEL: "resnet",
}
EVERY = [Combination(*each) for each in product(OBJECTIVES, FAMILIES, (support.TEXT, support.IMAGES), ("cpu", "xla"))]


def cases(combinations):
    def name(each):
        return f"{each.objective}-{FAMILIES[each.model]}-{each.input}-{each.device}"

    return pytest.mark.parametrize("combination", combinations, ids=name)


def row_for(objective, number):
    prompt, reply = f"sky {number}?", "red" + " red" * number
    if objective == "classify":
        return {"text": prompt, "label": "ab"[number % 2]}
    if objective == "grpo":
        return {"prompt": prompt}
    if objective == "kto":
        return {"prompt": prompt, "completion": reply, "label": number % 2 == 0}
    if objective in ("sft", "distill"):
        return {"prompt": prompt, "completion": reply}
    return {"prompt": prompt, "chosen": reply, "rejected": "blue"}


@pytest.fixture
def job_of(tmp_path, tiny_base, tiny_with_eyes):
    def job_of(combination):
        has_tower = combination.model == support.VISION_LANGUAGE
        model = (tiny_with_eyes if has_tower else tiny_base)(FAMILIES[combination.model])
        rows = [row_for(combination.objective, number) for number in range(4)]
        if combination.input == support.IMAGES:
            rows = [row | {"image": each["image"]} for row, each in zip(rows, image_rows(tmp_path, 4), strict=True)]
        job = job_dict(tmp_path, model, rows)
        if combination.input == support.IMAGES and not has_tower:  # a model with a tower finds the column itself
            job["data"]["image"] = "image"
        if combination.model == support.IMAGE_MODEL and combination.input == support.IMAGES:
            job["data"]["ignore"] = ["text"]
        own = {"teacher": model} if combination.objective == "distill" else {}
        if combination.objective == "grpo":
            own = {"rewards": ["tests.support.rewards:of_images"], "group_size": 2}
            job["sampling"] = {"max_new_tokens": 4}
        job["train"] |= {"steps": 1, "batch_size": 4}
        return job | {
            "objective": {"kind": combination.objective, **own},
            "parallel": {"device": combination.device},
        }

    return job_of


@pytest.mark.slow
@cases([each for each in EVERY if each.is_supported])
def test_a_supported_combination_is_used(job_of, combination):
    job = job_of(combination)
    if combination.device == "xla":  # tests/backends/xla trains there
        planned = plan(job)
        assert planned.trained_parameters > 0 and not any("not read" in note for note in planned.notes)
        return
    assert spec_of(job).train.has_images == (combination.input == support.IMAGES)
    (line,) = train_on(1, job).lines
    assert line["tokens"] > 0 and (line["grad_norm"] > 0 or combination.objective == "distill")


@cases([each for each in EVERY if not each.is_supported])
def test_any_other_is_refused_with_a_key_to_change(job_of, combination):
    lacks_its_images = combination.model == support.IMAGE_MODEL and combination.objective == "classify"
    prepare = plan if combination.device == "xla" and not lacks_its_images else spec_of
    job = job_of(combination) | ({"parallel": {}} if lacks_its_images else {})
    with pytest.raises(JobError, match=r"^(model\.path|model\.vision|data\.image|parallel\.device): |set data\.image"):
        prepare(job)


def test_the_advice_of_a_refusal_works(job_of):
    job = job_of(Combination("classify", support.VISION_LANGUAGE, support.IMAGES, "cpu"))
    with pytest.raises(
        JobError, match=r"classify does not train a vision-language model on images; set model\.vision: none"
    ):
        spec_of(job)
    assert len(spec_of(job, "model.vision=none").train) == 4


def test_the_docs_have_the_table():
    assert support.as_markdown() in (Path(__file__).parents[2] / "docs/models.md").read_text()


def test_a_run_that_was_stored_with_vision_open_is_still_evaluated_on_its_text(job_of):
    run = train_on(1, job_of(Combination("dpo", support.VISION_LANGUAGE, support.IMAGES, "cpu")), "model.vision=none")
    finished = FinishedRun.open(str(run.folder))
    record = replace(finished.record, tokenisation=3)
    stored_earlier = replace(finished, job=finished.job.derived(model={"vision": "auto"}), record=record)
    assert stored_earlier.job_of_export().model.vision == "none"


def test_a_model_without_a_tower_leaves_vision_open_for_whoever_reuses_the_runs_job(job_of):
    assert (
        spec_of(job_of(Combination("classify", support.IMAGE_MODEL, support.IMAGES, "cpu"))).job.model.vision == "auto"
    )
