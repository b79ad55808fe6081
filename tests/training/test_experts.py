"""Mixtures of experts: divided among workers, with a balancing loss, and with adapters."""

import json
import math
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

from raytrain_app import JobError, load_job, plan
from raytrain_app.backends.tasks import start_worker
from raytrain_app.model import products
from raytrain_app.model.bitsandbytes_import import bitsandbytes
from raytrain_app.model.transforms.experts import products as expert_products
from raytrain_app.training.loop import accumulate_gradients
from tests.support import reference
from tests.support.faults import StopAfter, weights_of
from tests.support.jobs import LORA, assert_step_is_exact, job_dict, read_lines, spec_of, step_on, token_rows, train_on
from tests.support.models import save_model
from tests.support.ranks import on_ranks

BALANCED = {"qwen3-moe": 0.5, "gpt-oss-8": 0.5, "deepseek-v3": 0}  # large, so that a wrong gradient would show
EXPERT_LORA = [LORA, "model.lora.experts=true"]


def balancing_loss(model, rows):
    """The mean of what the model's own forward pass gives for each row alone."""
    tokens = (torch.tensor([row["input_ids"]]) for row in rows)
    return torch.stack([model(each, use_cache=False, output_router_logits=True).aux_loss for each in tokens]).mean()


def loss_with(coefficient):
    return lambda model, rows: reference.loss(model, rows) + (coefficient and coefficient * balancing_loss(model, rows))


def with_a_shared_prefix():
    rows = token_rows()
    for row in (rows[3], rows[5]):
        row["input_ids"][:3] = rows[0]["input_ids"][:3]
    return rows


@pytest.mark.cases(fast=1, ci=5)
@pytest.mark.parametrize("family", BALANCED)
@pytest.mark.parametrize(
    ("experts", "layout", "recompute"),
    [(1, "shard: all", "none"), (2, "context: 2", "all"), (4, "shard: data, context: 2, reshard: step", "2")],
)
def test_a_step_equals_the_reference_however_the_experts_are_divided(job_for, family, experts, layout, recompute):
    rows = with_a_shared_prefix()
    job = job_for(family, rows=rows)
    train = ["train.micro_tokens=40", f"train.recompute={recompute}", f"train.balancing_loss={BALANCED[family]}"]
    steps = step_on(4, job, f"parallel={{experts: {experts}, {layout}}}", *train)
    expected = reference.gradients(reference.load(job["model"]["path"]), rows, loss=loss_with(BALANCED[family]))
    for step in steps:
        reference.assert_equal(step, *expected)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(
    ("family", "workers", "layout"),
    [
        ("llama4", 4, "experts: 2, shard: none"),
        ("nemotron-h", 4, "experts: 4, wrap: 40, offload: true"),
        ("qwen3.5-moe", 3, "experts: 3, context: 3"),
        ("granite4", 4, "experts: 2, shard: 2"),
    ],
)
def test_other_families_and_layouts(job_for, family, workers, layout):
    assert_step_is_exact(workers, job_for(family), f"parallel={{{layout}}}", "train.micro_tokens=64")


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gpt-oss-8"])
def test_in_bf16_the_loss_and_the_gradient_stay_near_the_references(job_for, family):
    job = job_for(family)
    step = step_on(2, job, "train.precision=bf16", "parallel={experts: 2, context: 2}")[0]
    loss, expected = reference.gradients(reference.load(job["model"]["path"]), token_rows())
    # Rounding sends a few tokens to other experts, which moves the gradient more than in a dense model.
    assert step.loss == pytest.approx(loss, rel=2e-3) and reference.distance(step.gradients, expected) < 0.15


@pytest.mark.slow
def test_divided_experts_generate_and_score_preferences_as_one_worker_does(tmp_path, tiny):
    pairs = [{"prompt": "the sky" * n, "chosen": " is blue", "rejected": " is red" * n} for n in (1, 2, 3)]
    job = job_dict(tmp_path, tiny("qwen3.5-moe"), pairs)
    settings = ["objective=dpo", "train.steps=2", "train.balancing_loss=0.1", f"data.eval={job['data']['train']}"]
    settings += ["eval={metrics: [exact_match], max_new_tokens: 4}"]
    alone = train_on(1, job, *settings, "name=alone")
    divided = train_on(2, job, *settings, "parallel.experts=2")
    assert divided.losses == pytest.approx(alone.losses, rel=1e-4)
    assert read_lines(divided.folder / "generations.jsonl") == read_lines(alone.folder / "generations.jsonl")


def test_workers_without_examples_and_experts_without_tokens_hang_nothing(job_for):
    steps = assert_step_is_exact(4, job_for("qwen3-moe", [(1, 1)]), "parallel.experts=4", "train.recompute=all")
    gradient = steps[0].gradients["model.layers.0.mlp.experts.down_proj"]
    assert (gradient.flatten(1).abs().amax(1) == 0).sum() >= 6


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("family", BALANCED)
def test_a_run_resumes_with_other_expert_groups_and_exports_the_bases_tensors(job_for, family):
    rows = token_rows()
    job = job_for(family, rows=rows)
    settings = ["train.batch_size=4", "train.steps=6", f"train.balancing_loss={BALANCED[family]}"]
    train_on(4, job, *settings, "parallel.experts=2", task=StopAfter(2))
    train_on(1, job, *settings, task=StopAfter(3))
    run = train_on(4, job, *settings, "parallel={experts: 4, shard: 2}")
    assert "Resuming after step 3" in run.notices and "experts 4 x shards 1" in run.notices

    model = reference.load(job["model"]["path"])
    steps = reference.train(model, [rows[:4], rows[4:]] * 3, [1e-3] * 6, loss=loss_with(BALANCED[family]))
    assert [(line["loss"], line["grad_norm"]) for line in run.lines] == [pytest.approx(x, rel=1e-4) for x in steps]
    assert weights_of(run.folder).keys() == load_file(f"{job['model']['path']}/model.safetensors").keys()
    assert reference.distance(reference.load(run.folder / "model").state_dict(), model.state_dict()) < 1e-4


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("optimizer", ["muon", "adamw8bit"])
def test_other_optimizers_give_the_same_weights_with_divided_experts(tmp_path, optimizer):
    job = job_dict(tmp_path, save_model(tmp_path / "model", "qwen3-moe", moe_intermediate_size=256), token_rows())
    settings = ["train.steps=2", "train.batch_size=4", f"train.optimizer={optimizer}"]
    alone = train_on(1, job, *settings, "name=alone")
    train_on(4, job, *settings, "parallel.experts=2", task=StopAfter(1))
    divided = train_on(4, job, *settings, "parallel={experts: 2, shard: 2}")
    assert reference.distance(weights_of(divided.folder), weights_of(alone.folder)) < 1e-4


def test_the_load_and_the_balancing_loss_are_those_of_the_examples_alone(job_for):
    rows = with_a_shared_prefix()
    job = job_for("qwen3-moe", rows=rows)
    run = train_on(4, job, "parallel={context: 2, experts: 2}", "train.balancing_loss=auto", "train.micro_tokens=40")
    model = reference.load(job["model"]["path"])
    outputs = [model(torch.tensor([row["input_ids"]]), output_router_logits=True) for row in rows]
    by_layer = [torch.cat([output.router_logits[layer] for output in outputs]) for layer in range(2)]
    loads = [logits.topk(2).indices.flatten().bincount(minlength=8).double() for logits in by_layer]
    peaks = [float(load.max() / load.mean()) for load in loads]
    (line,) = run.lines
    assert (line["expert_load"], line["expert_load_worst_layer"]) == pytest.approx((sum(peaks) / 2, max(peaks)))
    assert line["idle_experts"] == sum(int((load == 0).sum()) for load in loads) / 16
    assert line["balancing_loss"] == pytest.approx(balancing_loss(model, rows).item(), rel=1e-5)
    assert line["loss"] == pytest.approx(loss_with(model.config.router_aux_loss_coef)(model, rows).item(), rel=1e-5)


@pytest.mark.parametrize("uses_onednn", [False, True], ids=["grouped matmul", "loop"])
@pytest.mark.parametrize("is_in_by_out", [False, True])
def test_the_grouped_product_and_its_gradients(monkeypatch, uses_onednn, is_in_by_out):
    calls = []
    kernel = expert_products.grouped_mm
    monkeypatch.setattr(products, "USE_ONEDNN", uses_onednn)
    monkeypatch.setattr(expert_products, "grouped_mm", lambda *args, **kw: calls.append(1) or kernel(*args, **kw))
    counts = torch.tensor([3, 0, 70, 1, 0])
    rows, weights = torch.randn(74, 64, requires_grad=True), torch.randn(5, 72, 64, requires_grad=True)
    given = weights.mT.contiguous() if is_in_by_out else weights
    actual = expert_products.grouped_linear(rows, given, counts.cumsum(0).int(), is_in_by_out)
    expected = torch.einsum("ri,roi->ro", rows, weights.repeat_interleave(counts, dim=0))
    results = [(each, *torch.autograd.grad(each, (rows, weights), expected.detach())) for each in (actual, expected)]
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-4)
    assert len(calls) == (0 if uses_onednn else 3)


def in_4_bits(matrix):
    return bitsandbytes().dequantize_4bit(*bitsandbytes().quantize_4bit(matrix.bfloat16().float(), quant_type="nf4"))


@pytest.mark.parametrize(
    ("family", "experts", "quantize"), [("qwen3-moe", 1, "null"), ("gpt-oss-8", 2, "nf4"), ("nemotron-h", 4, "nf4")]
)
def test_the_experts_adapters_get_the_gradients_of_their_formula(job_for, family, experts, quantize):
    job = job_for(family)
    method = [*EXPERT_LORA, "model.lora.targets=[q_proj]", f"model.quantize={quantize}"]
    step = step_on(4, job, *method, f"parallel.experts={experts}", "train.micro_tokens=64")[-1]
    model = reference.load(job["model"]["path"])
    for name, weight in model.named_parameters():
        is_linear = isinstance(model.get_submodule(name.rpartition(".")[0]), torch.nn.Linear) and weight.ndim == 2
        if quantize == "nf4" and (f"{name}_lora_A" in step.adapter or (is_linear and "lm_head" not in name)):
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                matrix.copy_(in_4_bits(matrix))
    reference.with_lora(model, 3, 5, {name: each for name, each in step.adapter.items() if ".lora_" in name})
    for name in [name.removesuffix("_lora_A") for name in step.adapter if name.endswith("_lora_A")]:
        owner, _, matrix = name.rpartition(".")
        module = model.get_submodule(owner)
        a, b = (torch.nn.Parameter(step.adapter[f"{name}_lora_{part}"]) for part in "AB")
        module.register_parameter(f"{matrix}_lora_A", a)
        module.register_parameter(f"{matrix}_lora_B", b)
        change = 5 / 3 * b @ a
        adapted = getattr(module, matrix).detach() + (change.mT if module.is_transposed else change)
        delattr(module, matrix)
        setattr(module, matrix, adapted)
    assert sum("experts" in name for name in step.gradients) >= 4
    reference.assert_equal(step, *reference.gradients(model, read_lines(job["data"]["train"])))


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss-8", "llama4"])
@pytest.mark.slow
def test_plain_peft_loads_the_experts_adapter_and_a_later_run_continues_it(job_for, family):
    job, rows = job_for(family), token_rows()
    settings = [*EXPERT_LORA, f"data.eval={job['data']['train']}", "train.steps=2", "train.learning_rate=0.03"]
    train_on(2, job, *settings, "parallel.experts=2", "model.lora.dropout=0.1", task=StopAfter(1))
    run = train_on(2, job, *settings, "model.lora.dropout=0.1")
    adapted = AutoPeftModelForCausalLM.from_pretrained(run.folder / "adapter").eval()
    for model in (adapted, reference.load(run.folder / "model")):
        assert reference.loss(model, rows).item() == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            parameter *= not ("experts." in name and "lora_" in name)
    assert reference.loss(adapted, rows).item() > run.metrics["eval_loss"] * 1.001

    later = [f"model.init_from={run.folder}", "name=later", "train.steps=1"]
    continued = train_on(2, job, *EXPERT_LORA, *later, "parallel.experts=2")
    assert continued.losses == pytest.approx([run.metrics["eval_loss"]], rel=1e-5)
    with pytest.raises(JobError, match=r"model.lora.experts: the adapter in model.init_from has true"):
        spec_of(job, LORA, *later)


def test_qlora_exports_the_4_bit_experts_that_it_trained_on(job_for):
    job = job_for("qwen3-moe")
    settings = [*EXPERT_LORA, "model.quantize=nf4", f"data.eval={job['data']['train']}", "train.learning_rate=0.03"]
    run = train_on(2, job, *settings, "parallel.experts=2")
    merged = reference.loss(reference.load(run.folder / "model"), token_rows()).item()
    assert merged == pytest.approx(run.metrics["eval_loss"], rel=1e-5)


def test_a_job_that_does_not_ask_keeps_its_targets_and_is_told(job_for):
    run = train_on(1, job_for("qwen3-moe"), LORA)
    assert not any("experts" in name for name in weights_of(run.folder, "adapter"))
    assert not json.loads((run.folder / "adapter/adapter_config.json").read_text())["target_parameters"]
    assert "model.lora.experts: true" in run.notices and "balancing_loss" not in run.lines[0]


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        (
            "qwen3-moe",
            "parallel={experts: 3, workers: 3}",
            "3 does not divide this model's 8 experts; use 1, 2, 4 or 8",
        ),
        ("qwen3-moe", "parallel={experts: 4, workers: 2}", "parallel.experts: 4 does not divide 2 workers"),
        ("llama", "parallel.experts=2", "parallel.experts: this model has no fused experts"),
        ("llama", "model.lora.experts=true", "model.lora.experts: this model has no fused experts"),
        ("qwen3-moe", "model.lora={experts: true, dora: true}", "peft has no DoRA for fused experts"),
        ("deepseek-v3", "train.balancing_loss=0.01", "train.balancing_loss: this model has no load-balancing loss"),
        ("qwen3-moe", "model.config.output_router_logits=true", "set train.balancing_loss instead"),
        ("qwen3-moe", "model.config.router_aux_loss_coef=0.01", "set train.balancing_loss instead"),
    ],
)
def test_what_cannot_work_is_refused_before_workers_start(job_for, family, setting, message):
    with pytest.raises(JobError, match=message):
        spec_of(job_for(family), setting)


def bytes_sent_in_a_step(spec, host):
    """Counts what this rank hands to each collective, less its own part."""

    def counted(name, passes=1):
        def collective(*args, **kwargs):
            if name == "all_to_all_single":
                _, rows, _, counts, group = args
                sent[name] += (sum(counts) - counts[group.rank()]) * math.prod(rows.shape[1:]) * rows.itemsize
            else:
                given = [*args, *kwargs.values()]
                size = kwargs["group"].size()
                sent[name] += passes * max(x.nbytes for x in given if torch.is_tensor(x)) * (size - 1) / size
            return real(*args, **kwargs)

        real = getattr(dist, name)
        return patch.object(dist, name, collective)

    worker, sent = start_worker(spec, host), Counter()
    with ExitStack() as stack:
        for name in ("all_gather_single", "reduce_scatter_single", "all_to_all_single"):
            stack.enter_context(counted(name))
        stack.enter_context(counted("all_reduce", passes=2))
        accumulate_gradients(worker, spec.train.take(range(len(spec.train))), 1)
    return sent


@pytest.mark.parametrize(
    ("family", "layout"),
    [("qwen3-moe", "experts: 1"), ("qwen3-moe", "experts: 4"), ("qwen3.5-moe", "experts: 2, context: 2, shard: 2")],
)
def test_the_plan_has_the_bytes_that_four_workers_send(job_for, family, layout):
    job = job_for(family, [(9 + number, 120 - 3 * number) for number in range(16)])
    settings = [f"parallel={{workers: 4, device: cpu, {layout}}}", "train.micro_tokens=300", "train.recompute=2"]
    measured = sum(on_ranks(4, bytes_sent_in_a_step, spec_of(job, *settings)), Counter())
    planned = {kind: sum(sent.values()) for kind, sent in plan(load_job(job, settings)).sent_bytes.items()}
    tokens = sum(amount for kind, amount in planned.items() if kind.startswith("tokens_to"))
    print(f"{layout}: sent {measured.total() / 4:,.0f} ({measured['all_to_all_single'] / 4:,.0f} all-to-all)", planned)
    assert measured.total() / 4 == pytest.approx(sum(planned.values()), rel=0.03)
    assert measured["all_to_all_single"] / 4 == pytest.approx(tokens, rel=0.1)
