"""An objective's keys, its metrics beside TRL's, and what the rest of a run makes of them."""

import pytest
import torch

from raytrain_app import JobError, load_job
from raytrain_app.launch.portable_job import model_folders
from tests.support import preferences, reference
from tests.support.jobs import LORA, job_dict, spec_of, train_on, write_rows

JOB = {"model": {"path": "owner/model"}, "data": {"train": "pairs.jsonl"}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["objective={kind: orpo, margin: 1}"], "objective.margin: orpo has no such setting; .* kind simpo"),
        (["objective={kind: dpo, beta: 0}"], "objective.beta: 0 is not valid; use a number above 0"),
        (
            ["objective={kind: dpo, loss: ipo, label_smoothing: 0.1}"],
            "objective.label_smoothing: the ipo loss has none",
        ),
        (["objective={kind: dpo, loss_type: ipo}"], "did you mean objective.loss"),
        (["objective=distill"], "objective.teacher: missing"),
        (["objective={kind: distill, teacher: a/b, sft_weight: 2}"], "objective.sft_weight: .* use 0 to 1"),
        (["objective={kind: dpo, reference: 'https://me:pw@host/m'}"], "^objective.reference: (?!.*pw)"),
        (["objective={kind: dpo, revision: v1}"], "use model.revision"),
        (["data.chosen={a}"], "data.chosen: sft does not read it; .* dpo, simpo, orpo or reward"),
        (["objective=dpo", "data.completion={a}"], "data.completion: dpo does not read it"),
        (["objective=dpo", "data.targets=all"], "data.targets: dpo compares replies"),
        (["objective=kto", "train.batch_size=1"], "train.batch_size: .* use 2 or more"),
        (["objective=reward", "eval.metrics=[bleu]"], "eval.metrics: a reward model generates nothing"),
        (["objective={kind: dpo, group_size: 4}"], "objective.group_size: dpo has no such setting; .* kind grpo"),
        (["objective={kind: grpo, loss: ipo}"], "objective.loss: .* dapo, grpo, dr_grpo, gspo or cispo"),
        (["objective={kind: grpo, clip: [1.5, 0.2]}"], "objective.clip: .* use 0 to 1"),
        (["objective={kind: grpo, max_turns: 2}"], "objective.max_turns: without tools"),
        (["objective=grpo", "data.targets=all"], "data.targets: grpo trains on the replies that it samples"),
        (["objective=grpo", "eval.best=loss"], "eval.best: loss is not measured; use reward"),
        (["objective=dpo", "eval.best=accuracy"], "eval.best: accuracy is not measured; .*rewards/accuracies"),
    ],
)
def test_a_setting_that_does_not_suit_the_objective_is_refused(settings, message):
    with pytest.raises(JobError, match=message):
        load_job(JOB, settings)


def test_a_default_that_is_written_out_is_the_same_run_and_another_value_is_not(job_for):
    job, settings = job_for("llama", rows=preferences.pair_rows()), ["train.steps=1", "train.learning_rate=auto"]
    assert train_on(1, job, "objective=dpo", *settings).lines[0]["learning_rate"] == 1e-6
    assert spec_of(job, "objective=reward", LORA, "name=other", *settings).job.train.learning_rate == 1e-3
    same = spec_of(job, "objective=dpo", "objective.beta=0.1", *settings)
    assert not same.folder.needs_training(same.job, same.record)
    with pytest.raises(JobError, match=r"objective\.beta: was 0\.1, now 0\.2"):
        train_on(1, job, "objective={kind: dpo, beta: 0.2}", *settings)


def test_a_teachers_folder_is_one_that_the_cluster_needs():
    job = load_job(JOB, ["objective={kind: distill, teacher: /models/big}"])
    assert model_folders(job) == {"objective.teacher": "/models/big"}


def test_a_reward_models_run_is_a_folder_that_the_cluster_needs():
    job = load_job(JOB, ["objective={kind: grpo, rewards: [length, {model: runs/rm}, {model: 's3://bucket/rm'}]}"])
    assert model_folders(job) == {"objective.rewards[1].model": "runs/rm"}


@pytest.mark.usefixtures("scoring_leaks")
def test_evaluation_stops_early_on_accuracy_and_the_report_and_card_show_it(tiny, tmp_path):
    rows = [{"prompt": f"{n} sky?", "chosen": "blue", "rejected": "green"} for n in range(4)]
    job, flipped = job_dict(tmp_path, tiny("llama"), rows), [{"prompt": "a", "chosen": "green", "rejected": "blue"}]
    job["data"]["eval"] = [job["data"]["train"], {"path": write_rows(tmp_path / "f.jsonl", flipped), "name": "flipped"}]
    job["eval"] = {
        "every": 1,
        "patience": 2,
        "best": "rewards/accuracies",
        "metrics": ["exact_match"],
        "max_new_tokens": 2,
    }
    run = train_on(3, job, "objective=dpo", "train.steps=9", "export.checkpoint=best")
    assert (run.metrics["steps"], run.metrics["exported_step"]) == (3, 1)
    assert (run.metrics["eval_rewards/accuracies"], run.metrics["eval_flipped_rewards/accuracies"]) == (0.8, 0)
    assert (run.folder / "generations.jsonl").read_text().count('"references": ["blue"]') == 4
    page, card = (run.folder / "report.html").read_text(), (run.folder / "model/README.md").read_text()
    assert all(f"<figcaption>{title}<" in page for title in ("Training reward margin", "Eval preference accuracy, %"))
    assert "DPO (beta 0.1, loss sigmoid)" in card and "16 pairs each" in card and "rewards/accuracies" in card


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(("kind", "loss"), [("dpo", "sigmoid"), ("dpo", "ipo"), ("dpo", "hinge"), ("kto", None)])
def test_five_steps_losses_and_rewards_agree_with_trl(job_for, tmp_path, kind, loss):
    """TRL takes KTO's baseline over a micro-batch, so it gets each step as one."""
    import datasets
    import trl
    from transformers import AutoTokenizer

    rows = preferences.verdict_rows() if kind == "kto" else preferences.pair_rows()
    job = job_for("llama", rows=rows)
    run = train_on(3, job, f"objective={kind}", *[f"objective.loss={loss}"] * bool(loss), "train.steps=5")

    class Trainer(getattr(trl, f"{kind.upper()}Trainer")):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    if kind == "kto":
        rows = [row | {"KL_completion_ids": rows[index - 1]["completion_ids"]} for index, row in enumerate(rows)]
    options = {"max_steps": 5, "per_device_train_batch_size": len(rows), "learning_rate": 1e-3, "logging_steps": 1}
    options |= {"lr_scheduler_type": "constant", "use_cpu": True, "bf16": False, "save_strategy": "no"}
    arguments = getattr(trl, f"{kind.upper()}Config")(
        tmp_path / "trl", **options, **({"loss_type": loss} if loss else {})
    )
    path = job["model"]["path"]
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": AutoTokenizer.from_pretrained(path)}
    with torch.random.fork_rng():
        trainer = Trainer(reference.load(path), reference.load(path), arguments, **given)
        trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    names = ["loss", "rewards/chosen", "rewards/rejected", "rewards/margins"]
    for name in (*names, "kl" if kind == "kto" else "rewards/accuracies"):
        assert [line[name] for line in run.lines] == pytest.approx([line[name] for line in theirs], abs=1e-4), name
    assert [line["logps/chosen"] for line in run.lines] == pytest.approx([x["logps/chosen"] for x in theirs], rel=1e-5)
    assert run.lines[-1]["rewards/margins"] > 0.1


@pytest.mark.parametrize("null", [None, "null"])
def test_a_null_key_has_its_kinds_default(null):
    job = load_job({"model": {"path": "a"}, "data": {"train": "b"}, "objective": {"kind": "simpo", "beta": null}})
    assert job.objective.beta == 2 and load_job(job, ["objective.kind=dpo"]).objective.beta == 0.1
