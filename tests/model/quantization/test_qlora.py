"""QLoRA against the reference on the weights that `transformers` and bitsandbytes dequantise."""

import shutil
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from raytrain_app import JobError, load_job
from raytrain_app.backends.tasks import start_worker
from raytrain_app.model.transforms.quantization.nf4 import Nf4Linear
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.tools.inference.local_model import LocalModel
from raytrain_app.training.export.from_checkpoint import export_checkpoint
from raytrain_app.training.loop import accumulate_gradients
from tests.backends.fsdp.test_compile import Traced, compiling_with
from tests.support import reference
from tests.support.jobs import LORA, job_dict, one_step, read_lines, spec_of, step_on, token_rows, train_on
from tests.support.methods import (
    LAYOUTS,
    QLORA,
    STEPS,
    assert_same_steps,
    dequantized,
    exported_weights,
    load_in_4bit,
    train_across,
    with_exported_adapter,
    with_peft,
)
from tests.support.models import save_model
from tests.support.ranks import on_ranks
from tests.training.test_prefixes import NESTED


def assert_step_is_exact(workers, job, *settings, dtype=torch.bfloat16, **options):
    steps = step_on(workers, job, LORA, QLORA, *settings, **options)
    model = reference.with_lora(dequantized(job["model"]["path"], dtype), 3, 5, steps[0].adapter)
    expected = reference.gradients(model, read_lines(job["data"]["train"]))
    for step in steps:
        reference.assert_equal(step, *expected)
    return steps


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(
    ("family", "workers", "settings"),
    [
        ("llama", 1, []),
        ("llama", 3, ["train.recompute=all", "parallel.wrap=[Linear]", "model.lora.targets=[v_proj]"]),
        ("llama", 4, [*LAYOUTS[4], "train.recompute=2", "parallel.reshard=step"]),
        ("gpt2", 3, ["parallel.context=3", "parallel.wrap=[Conv1D]", "model.lora.targets=[c_fc]"]),
        ("flan-t5", 4, ["parallel.context=2", "parallel.offload=true"]),  # transformers leaves `wo` as it is
        ("mamba", 1, ["model.lora.targets=[in_proj]"]),  # it reads its layers' weights directly
    ],
    ids=str,
)
def test_a_step_equals_the_reference(job_for, family, workers, settings):
    job = job_for(family, rows=NESTED if family == "llama" else None)
    steps = assert_step_is_exact(workers, job, *settings)
    assert torch.uint8 in steps[0].dtypes["frozen"] and (steps[0].shares_prefixes or family != "llama")


@pytest.mark.slow
def test_blocks_that_cross_rows_and_end_short_and_fp16_scales(tmp_path):
    path = save_model(tmp_path / "base", "llama", torch.float16, hidden_size=30, head_dim=10, intermediate_size=7)
    assert_step_is_exact(3, job_dict(tmp_path, path, token_rows()), dtype=torch.float16)


@pytest.mark.parity
def test_half_precision_gathers_the_same_bytes(job_for):
    job = job_for("llama")
    step = step_on(2, job, LORA, QLORA, "train.precision=fp16")[0]
    model = reference.with_lora(dequantized(job["model"]["path"]), 3, 5, step.adapter)
    loss, gradients = reference.gradients(model, read_lines(job["data"]["train"]))
    assert step.loss == pytest.approx(loss, rel=1e-3) and reference.distance(step.gradients, gradients) < 0.01


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("workers", [(1, 4, 3), (3, 1)], ids=str)
def test_a_run_equals_peft_across_layouts_and_exports_what_it_trained(job_for, tmp_path, workers):
    job, settings = job_for("llama" if len(workers) == 3 else "gpt2"), [LORA, QLORA, "train.learning_rate=0.01"]
    path, rows = job["model"]["path"], read_lines(job["data"]["train"])
    run = train_across(workers, job, *settings)

    model = with_peft(dequantized(path), job, *settings)
    assert_same_steps(run, reference.train(model, [rows] * STEPS, [0.01] * STEPS))
    trained = pytest.approx(reference.loss(model, rows).item(), rel=1e-5)
    assert run.metrics["eval_loss"] == trained
    assert reference.loss(reference.load(run.folder / "model"), rows).item() == trained
    assert reference.loss(with_exported_adapter(dequantized(path), run), rows).item() == trained
    assert reference.distance(dequantized(path).state_dict(), reference.load(path).state_dict()) > 0.001
    served = with_exported_adapter(load_in_4bit(path), run)
    with torch.no_grad():
        assert reference.loss(served, rows).item() == pytest.approx(run.metrics["eval_loss"], rel=2e-3)
    assert "QLoRA of rank 3 and alpha 5 on a 4-bit NF4 base, merged" in (run.folder / "model/README.md").read_text()
    export_checkpoint(str(run.folder), [], None, str(run.folder / "again"), lambda _: None)
    assert reference.distance(exported_weights(run, "again/model"), exported_weights(run)) < 1e-7


def test_an_adapter_with_a_whole_layer_loads_in_4_bits_as_the_manual_says(job_for):
    job = job_for("llama")
    run = train_across((1,), job, LORA, QLORA, "model.lora.also_train=[1.mlp]", "train.learning_rate=0.01")
    base = load_in_4bit(job["model"]["path"], llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"])
    with torch.no_grad():
        loss = reference.loss(with_exported_adapter(base, run), read_lines(job["data"]["train"]))
    assert loss.item() == pytest.approx(run.metrics["eval_loss"], rel=5e-3)


def test_generation_stays_in_4_bits_and_equals_the_merged_model(tiny, tmp_path):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    rows = [{"prompt": f"{n} sky", "completion": "blue or green"} for n in range(5)]
    job = job_dict(tmp_path, str(base), rows)
    settings = [f"data.eval={job['data']['train']}", "eval={metrics: [exact_match], max_new_tokens: 6}"]
    run = train_on(3, job, LORA, QLORA, "train={steps: 2, learning_rate: 0.02}", "export.dtype=fp32", *settings)

    def replies_and_layers():
        generator = LocalModel(FinishedRun.open(str(run.folder)))
        layers = sum(isinstance(module, Nf4Linear) for module in generator._generator._root.modules())
        return [generator.answer(row["prompt"], 6) for row in rows], layers

    replies, layers = replies_and_layers()
    shutil.rmtree(base)
    assert layers == 14 and replies_and_layers() == (replies, 0) and all(replies)
    assert [line["text"] for line in read_lines(run.folder / "generations.jsonl")] == replies


def _gathered_bytes(spec, host):
    worker, sizes, gather = start_worker(spec, host), [], dist.all_gather_single
    layers = [module for module in worker.engine.model.modules() if isinstance(module, Nf4Linear)]
    held = sum(each.to_local().nbytes for layer in layers for each in layer.parameters())
    with patch.object(dist, "all_gather_single", lambda out, *a, **k: sizes.append(out.nbytes) or gather(out, *a, **k)):
        accumulate_gradients(worker, spec.train.take([0]), 1)
    return held, sizes


def test_the_frozen_weights_take_and_move_little_over_half_a_byte_each(tmp_path):
    path = save_model(tmp_path / "base", "llama", hidden_size=192, intermediate_size=384)
    weights = 2 * 192 * 192 + 2 * 192 * 64 + 3 * 192 * 384  # in a block
    settings = ["model.lora={rank: 3, targets: [q_proj]}", QLORA, "parallel.workers=3"]
    ranks = on_ranks(3, _gathered_bytes, spec_of(job_dict(tmp_path, path, token_rows()), *settings))
    assert sum(held for held, _ in ranks) / (2 * weights) == 0.53125
    _, *blocks = ranks[0][1]
    assert blocks == [0.53125 * weights + 4 * (2 * 192 + 2 * 3 * 192)] * 4  # with the norms and the adapter


def _saved_when_compiled(spec, host):
    shapes = set()
    with compiling_with("aot_eager"):
        worker = start_worker(spec, host)
        batch = worker.engine.collator(spec.train.take([0]))
        recording = torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.add((t.numel(), t.dtype)), lambda t: t)
        with recording, worker.engine.compiler.training_on(batch):
            worker.engine.root(batch)
    return shapes, worker.engine.compiler.calls


@pytest.mark.release
def test_compiled_it_is_exact_and_keeps_no_dequantised_weight(job_for):
    job, compiled = job_for("llama", rows=NESTED), "train.compile=true"
    settings = [compiled, "train.recompute=2", "parallel.context=2"]
    assert all(step.compiled_calls for step in assert_step_is_exact(2, job, *settings, task=Traced(one_step)))
    ((shapes, calls),) = on_ranks(1, _saved_when_compiled, spec_of(job, LORA, QLORA, compiled, "model.lora.dora=true"))
    assert calls and (48 * 48 // 2, torch.uint8) in shapes and (48 * 48, torch.float32) not in shapes


def test_it_needs_lora_and_is_part_of_the_runs_identity(job_for):
    job = job_for("llama")
    with pytest.raises(JobError, match=r"model.quantize: 4-bit weights can't be trained.* add model.lora: \{\}"):
        load_job(job, [QLORA])
    train_on(1, job, LORA)
    with pytest.raises(JobError, match=r"model\.quantize: was unset, now 'nf4'"):
        train_on(1, job, LORA, QLORA)
