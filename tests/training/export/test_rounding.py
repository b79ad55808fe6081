"""An export in 16 bits keeps updates that are smaller than the gap between its numbers, and the run scores it."""

import json
import weakref
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from raytrain_app.backends import tasks
from raytrain_app.run import ownership
from raytrain_app.storage.location import Location, node_cache
from raytrain_app.training.export import files, verifying
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from raytrain_app.training.export.rounding import rounded
from tests.support import preferences, reference
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import LORA, job_dict, read_lines, run_plainly, token_rows, train_on
from tests.support.models import save_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [1.0, -0.0390625])
def test_rounding_keeps_the_mean_and_only_picks_a_neighbour(dtype, value):
    low = torch.tensor(value, dtype=dtype)
    gap = float(torch.nextafter(low, 2 * low)) - value
    values = torch.full((1025, 2049), value + gap / 64)  # more than two chunks, and of an odd size
    result = rounded(values, dtype, 0, "w").double()
    assert set(result.unique().tolist()) == {value, value + gap}
    assert (result.mean().item() - value) / gap == pytest.approx(1 / 64, rel=0.03)


def test_rounding_depends_only_on_the_seed_the_name_and_the_values():
    values = torch.randn(300, 7, generator=torch.Generator().manual_seed(0))
    first = rounded(values, torch.bfloat16, 1, "w")
    assert torch.equal(first, rounded(values.T.contiguous().T, torch.bfloat16, 1, "w"))
    assert not torch.equal(first, rounded(values, torch.bfloat16, 2, "w"))
    assert not torch.equal(first, rounded(values, torch.bfloat16, 1, "v"))
    assert torch.equal(first, rounded(first.float(), torch.bfloat16, 5, "v"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("bf16"), "llama", torch.bfloat16, hidden_size=96, intermediate_size=256)


@pytest.fixture
def job(base, tmp_path):
    """DPO at a rate whose updates are far below bf16's gaps."""
    job = job_dict(tmp_path, base, preferences.pair_rows()) | {"objective": "dpo"}
    job["data"]["eval"] = job["data"]["train"]
    job["train"] |= {"steps": 4, "learning_rate": 3e-6}
    return job


def loss_of(model, job):
    rows, start = read_lines(job["data"]["train"]), reference.load(job["model"]["path"])
    return preferences.dpo(model, start, rows).item()


def kept_share(run, model, job):
    first = run.metrics["initial_eval_loss"]
    return (first - loss_of(model, job)) / (first - run.metrics["eval_loss"])


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("method", [[], [LORA, "train.learning_rate=5e-5", "model.lora.also_train=[norm]"]])
def test_the_export_keeps_the_gain_and_the_run_reports_its_own_scores(job, method):
    run = train_on(2, job, *method)
    assert {tensor.dtype for tensor in weights_of(run.folder).values()} == {torch.bfloat16}
    exported = reference.load(run.folder / "model")
    assert kept_share(run, exported, job) == pytest.approx(1, abs=0.2)  # so few weights average little noise away
    assert run.metrics["export_loss"] == pytest.approx(loss_of(exported, job), rel=1e-5)
    assert (
        run.metrics["export_loss"] != run.metrics["trained_loss"] == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    )
    assert (run.metrics["export_dtype"], run.metrics["export_data"]) == ("bf16", "eval")
    card = (run.folder / "model/README.md").read_text()
    assert f"{run.metrics['export_rewards/margins']:.4g} |" in card.partition("## Export")[2]
    ownership.refuse_to_replace(Location.of(run.folder / "model"))

    again = export_checkpoint(str(run.folder), [], None, None, print)
    assert files_of(again["model"]) == files_of(run.folder / "model")
    wide = export_checkpoint(str(run.folder), ["export.dtype=fp32"], None, str(run.folder.parent / "wide"), print)
    assert kept_share(run, reference.load(wide["model"]).bfloat16().float(), job) < 0.5
    if method:
        name = "model.norm.weight"
        whole = weights_of(run.folder, "adapter")[f"base_model.model.{name}"]
        assert torch.equal(whole, weights_of(run.folder)[name].float())


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("method", [[], [LORA, "train.learning_rate=5e-5"]])
def test_one_checkpoint_gives_the_same_bytes_in_any_layout(job, method):
    run = train_on(1, job, *method)
    weights = (run.folder / "model/model.safetensors").read_bytes()
    for layout in ("parallel.shard=all", "parallel.shard=2"):
        (run.folder / "result.json").unlink()
        assert "Resuming after step 4" in train_on(4, job, *method, layout).notices
        assert (run.folder / "model/model.safetensors").read_bytes() == weights


def round_to_nearest(spec, host):
    with patch.object(files, "rounded", lambda tensor, dtype, *_: tensor.to(dtype)):
        return run_plainly(spec, host)


def test_an_export_that_falls_short_is_widened_unless_the_job_names_its_type(job):
    run = train_on(2, job, task=round_to_nearest)
    assert "written again in fp32" in run.notices
    assert (run.metrics["export_dtype"], run.metrics["export_widened_from"]) == ("fp32", "bf16")
    assert json.loads((run.folder / "model/config.json").read_text())["dtype"] == "float32"
    assert kept_share(run, reference.load(run.folder / "model"), job) == pytest.approx(1, abs=0.01)
    assert "load and serve them in fp32" in (run.folder / "model/README.md").read_text()
    assert files_of(export_checkpoint(str(run.folder), [], None, None, print)["model"]) == files_of(
        run.folder / "model"
    )

    named = train_on(1, job, "name=named", "export.dtype=bf16", task=round_to_nearest)
    assert named.metrics["export_dtype"] == "bf16" and "loses part of what was learned" in named.notices


def test_a_run_in_bf16_exports_what_its_master_weights_learned(job):
    run = train_on(1, job, "train.precision=bf16")
    wide = export_checkpoint(str(run.folder), ["export.dtype=fp32"], None, None, print)["model"]
    start, exported, masters = (
        loss_of(reference.load(path), job) for path in (job["model"]["path"], run.folder / "model", wide)
    )
    assert (start - exported) / (start - masters) == pytest.approx(1, abs=0.1)
    assert run.metrics["export_loss"] == pytest.approx(exported, abs=2e-3)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(
    ("settings", "rows", "sample"),
    [
        (["objective=sft"], token_rows(), ("train", 8)),
        (["objective=sft", "data.eval_fraction=0.9"], token_rows([(2, 3), (4, 1)] * 40), ("eval", 64)),
        (
            ["objective=kto", "data.eval_fraction=0.9", "train.batch_size=4"],
            [
                row | {"prompt_ids": [5 + at, *row["prompt_ids"]]}
                for at, row in enumerate(preferences.verdict_rows() * 12)
            ],
            ("train", 4),
        ),
        (["objective=kto", "data.eval_fraction=0.5"], preferences.verdict_rows() * 2, ("eval", None)),
        (["objective=reward", LORA, "export.merge=false"], preferences.pair_rows(), ("train", None)),
        (["objective=distill", "objective.teacher=TEACHER", LORA, "model.quantize=nf4"], token_rows(), ("train", 8)),
    ],
)
def test_every_objective_is_scored_on_a_bounded_sample(base, tiny, tmp_path, settings, rows, sample):
    settings = [setting.replace("TEACHER", tiny("llama")) for setting in settings]
    run = train_on(3, job_dict(tmp_path, base, rows), "train.steps=2", *settings)
    assert run.metrics["export_data"] == sample[0] and sample[1] in (None, run.metrics["export_rows"])
    assert run.metrics["export_loss"] != run.metrics["trained_loss"]
    assert run.metrics["export_loss"] == pytest.approx(run.metrics["trained_loss"], rel=0.02)
    assert "## Export" in (run.folder / run.metrics["export_scored"] / "README.md").read_text()


def count_live_models(spec, host):
    start, models, alive = tasks.start_worker, [], []

    def starting(spec, host):
        alive.append(sum(model() is not None for model in models))
        worker = start(spec, host)
        models.append(weakref.ref(next(worker.engine.model.parameters())))
        return worker

    with patch.object(tasks, "start_worker", starting):
        run_plainly(spec, host)
    assert alive == [0, 0]
    return host.events


@pytest.mark.slow
def test_the_trained_model_is_freed_before_the_export_is_loaded(job):
    assert train_on(2, job, task=count_live_models).metrics["export_scored"] == "model"


def fail_to_load(spec, host):
    with patch.object(verifying, "_score_files", side_effect=MemoryError), suppress(MemoryError):
        run_plainly(spec, host)
    return host.events


@pytest.mark.slow
def test_a_run_whose_scoring_keeps_failing_still_finishes(job):
    train_on(1, job, task=StopAfter(3))
    for _ in range(2):
        assert train_on(1, job, task=fail_to_load).metrics is None
    run = train_on(1, job, task=fail_to_load)
    assert "the export is not scored" in run.notices and "export_loss" not in run.metrics
    assert kept_share(run, reference.load(run.folder / "model"), job) == pytest.approx(1, abs=0.1)


def test_an_export_in_a_bucket_is_scored_and_leaves_no_copy_on_the_node(job, s3, tmp_path):
    def copies():
        return set(Path(node_cache()).rglob("model.safetensors"))

    before = copies()
    run = train_on(2, job, f"storage={s3('runs')}")
    assert run.metrics["export_loss"] != run.metrics["trained_loss"] and copies() == before
    assert b"## Export" in (run.folder / "model/README.md").read_bytes()


@pytest.mark.slow
def test_rslora_is_exported_as_the_same_function_in_plain_lora(job_for):
    job = job_for("llama")
    job["data"]["eval"] = job["data"]["train"]
    settings = [LORA, "model.lora.rslora=true", "train.steps=2", "train.learning_rate=0.02"]
    run = train_on(1, job, *settings)
    config = json.loads((run.folder / "adapter/adapter_config.json").read_text())
    assert not config["use_rslora"] and config["lora_alpha"] / config["r"] == pytest.approx(5 / 3**0.5)
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter")
    loss = reference.loss(adapted, read_lines(job["data"]["train"])).item()
    assert loss == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    assert "SGLang" not in (run.folder / "adapter/README.md").read_text()

    later = train_on(1, job, *settings, "name=later", f"model.init_from={run.folder}", 'model.add_tokens=["<a>"]')
    assert later.metrics["initial_eval_loss"] == pytest.approx(loss, rel=1e-3)
    card = (later.folder / "adapter/README.md").read_text()
    assert "has trained token embeddings" in card and "vLLM and SGLang need the merged `model/`" in card
