"""What can be known of the CUDA path without a GPU."""

import random
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from raytrain_app.backends.fsdp import cuda
from raytrain_app.backends.tasks import run_training, start_worker
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.kinds.causal import DecoderCollator
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.verify.packing import why_not_packable
from raytrain_app.parallel import compat
from raytrain_app.training import loop
from raytrain_app.training.export import verifying
from tests.support import reference
from tests.support.cuda_branch import KERNELS, OnCudaBranch
from tests.support.jobs import LORA, assert_step_is_exact, example_of, one_step, spec_of, step_on, token_rows
from tests.support.models import config_of, is_pair
from tests.support.ranks import on_a_new_process, on_ranks
from tests.training.test_precision import assert_as_near_as_autocast
from tests.training.test_prefixes import NESTED


@pytest.mark.cases(fast=1)
@pytest.mark.parity
@pytest.mark.parametrize(("family", "rows"), [("t5", None), ("gemma2", NESTED), ("gpt2", NESTED)])
def test_the_bucketed_kernel_trains_as_the_reference(job_for, family, rows):
    settings = ["parallel.context=2", "train.recompute=2"]
    assert_step_is_exact(2, job_for(family, rows=rows), *settings, task=OnCudaBranch(one_step))


@pytest.mark.parametrize(("family", "rows"), [("t5", None), ("mistral", NESTED)])
def test_in_bf16_both_kernels_are_about_as_near_as_autocast(job_for, family, rows):
    job = job_for(family, rows=rows)
    step = step_on(2, job, "parallel.context=2", "train.precision=bf16", task=OnCudaBranch(one_step))[0]
    assert_as_near_as_autocast(job, step, "bf16")


@pytest.mark.parity
def test_a_hybrid_still_packs_where_kernels_for_gpus_alone_are_installed(monkeypatch):
    def gpu_kernel(query, key, value, g, beta, **_):
        raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")

    def plain(*args, **kwargs):
        return own(*args, **kwargs)

    own = qwen.torch_chunk_gated_delta_rule
    kernels = SimpleNamespace(gated_delta_rule=SimpleNamespace(chunk_gated_delta_rule=gpu_kernel))
    monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(ops=kernels))
    as_imported = use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")(plain)
    monkeypatch.setattr(qwen, "torch_chunk_gated_delta_rule", as_imported)
    assert why_not_packable(config_of("qwen3.5"), False) is None


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


def test_t5_and_gemma_2_issue_at_most_three_times_llamas_operations(tiny):
    """Views count too. SDPA is the memory-efficient kernel, which CUDA chooses for a mask."""

    def sdpa(query, key, value, mask, dropout, scale):
        mask = mask.expand(*query.shape[:3], -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(
            query, key, value, mask, True, dropout, scale=scale
        )[0]

    def operations(family, **changes):
        root = ModelWithLoss(
            reference.load(tiny(family), use_kernels=False, **changes).to(meta, torch.bfloat16), packed=True
        ).train()
        rows = token_rows(shapes, is_pair(family))
        pack = [example_of(**row, pair=is_pair(family)) for row in rows]
        with patch("torch.nn.functional.scaled_dot_product_attention", sdpa), Counting() as counting:
            root(kind_of(root.model.config).collator(root.model.config, meta, kernels=KERNELS)(pack)).backward()
        return counting.count

    meta, generator = torch.device("meta"), random.Random(0)
    shapes = [(generator.randint(30, 100), generator.randint(30, 150)) for _ in range(64)]
    llama, gemma2, t5 = operations("llama"), operations("gemma2"), operations("t5", dropout_rate=0.1)
    print(f"Llama {llama}, Gemma 2 {gemma2}, T5 with dropout {t5}")
    assert max(gemma2, t5) <= 3 * llama


def order_of_events(spec, host):
    def noting(owner, name):
        real = getattr(owner, name)
        return patch.object(owner, name, lambda *args: events.append(name) or real(*args))

    events = []
    with noting(loop.Updater, "step"), noting(DecoderCollator, "_collate"):
        run_training(spec, host)
    return events


def test_the_next_steps_micro_batches_are_ready_before_the_update(job_for):
    spec = spec_of(job_for("llama"), "train.steps=3", "parallel.workers=1")
    with spec.folder.claim(spec.job, spec.record):
        (events,) = on_ranks(1, order_of_events, spec)
    assert events[-7:-1] == ["_collate", "_collate", "step", "_collate", "step", "step"]  # the export's score follows


def casts_in_a_step(spec, host):
    worker, copied = start_worker(spec, host), []
    for module in worker.engine.root.modules():
        for group in compat.parameter_groups(module) if hasattr(module, "reshard") else ():
            group._to_unsharded = lambda real=group._to_unsharded, group=group: copied.append(group) or real()
    examples = spec.train.take(range(len(spec.train)))
    loop.accumulate_gradients(worker, examples, 1)
    elements = sum(each.sharded_param.numel() for group in copied for each in group.fsdp_params)
    trained = sum(each.numel() for each in worker.engine.model.parameters() if each.requires_grad)
    return len(worker.engine.packs(examples)), elements / trained


@pytest.mark.parity
@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
def test_a_lone_worker_casts_trained_weights_once_in_a_step_and_never_copies_frozen_ones(job_for, method):
    job, settings = job_for("llama"), ["parallel.reshard=false", "train.micro_tokens=64", *method]
    for precision, expected in (("bf16", 1), ("fp32", 0)):
        spec = spec_of(job, "parallel.workers=1", f"train.precision={precision}", *settings)
        ((micro_batches, copies),) = on_ranks(1, casts_in_a_step, spec)
        assert micro_batches > 2 and copies == expected
    assert_step_is_exact(1, job, *settings)
    assert_step_is_exact(2, job, *settings, "parallel.shard=none")


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parity
@pytest.mark.parametrize(
    ("family", "workers", "layout"),
    [
        ("llama", 2, "shard: all"),
        ("gpt2", 4, "shard: 2, context: 2"),
        ("qwen3-moe", 4, "experts: 2"),
        ("t5", 3, "shard: 3"),
    ],
)
def test_under_reshard_step_a_frozen_base_is_whole_and_only_the_adapters_are_sharded(job_for, family, workers, layout):
    settings = [LORA, f"parallel={{reshard: step, {layout}}}", "train.micro_tokens=32"]
    for step in assert_step_is_exact(workers, job_for(family), *settings):
        assert step.held["frozen"] == step.total["frozen"] and step.held["trainable"] < step.total["trainable"]


def staged_twice(spec, host):
    adamw = start_worker(spec, host).engine.build_optimizer(spec.optimizer)
    first = adamw.state(copy=True)
    places = [each.to_local().data_ptr() for each in first["model"].values()]
    for parameter in adamw.parameters:
        parameter.detach().to_local().fill_(7)
    is_a_copy = all((each.to_local() != 7).all() for each in first["model"].values())
    shards = [each.to_local() for each in adamw.state(copy=True)["model"].values()]
    is_reused = places == [shard.data_ptr() for shard in shards] and all((shard == 7).all() for shard in shards)
    in_one_buffer = max(places) - min(places) < 2 * sum(shard.nbytes for shard in shards)
    return is_a_copy, is_reused, in_one_buffer, all(each.untyped_storage().nbytes() == each.nbytes for each in shards)


def test_saves_go_through_one_buffer(job_for):
    assert on_ranks(2, staged_twice, spec_of(job_for("llama"), "parallel.workers=2")) == [(True,) * 4] * 2


def gathers_and_reads_in_an_export(spec, host):
    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            events.extend(["read"] * (func is torch.Tensor.cpu))
            return func(*args, **kwargs or {})

    def watched_export(worker, *rest):
        read_tensor = worker.engine.weights()
        noting = lambda *args: events.append("gather") or read_tensor(*args)  # noqa: E731
        with patch.object(type(worker.engine), "weights", lambda _: noting), Watching():
            return export(worker, *rest)

    events, export = [], verifying.export
    with patch.object(verifying, "export", watched_export):
        run_training(spec, host)
    return events


def test_in_an_export_the_other_ranks_wait_for_each_gather(job_for):
    spec = spec_of(job_for("llama"), "parallel.workers=2")
    with spec.folder.claim(spec.job, spec.record):
        _, events = on_ranks(2, gathers_and_reads_in_an_export, spec)
    assert events[:40] == ["gather", "read"] * 20 and "gather" not in events[40:]


def configured(environment):
    with patch.dict("os.environ", environment):
        cuda.configure_cuda()
    return torch._C._accelerator_getAllocatorSettings(), torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("", "expandable_segments:True"), ("max_split_size_mb:99", "max_split_size_mb:99,expandable_segments:True")],
)
def test_a_gpus_worker_expands_its_segments_and_keeps_cudnn_out_of_attention(given, wanted):
    assert on_a_new_process(configured, {"PYTORCH_CUDA_ALLOC_CONF": given}) == (wanted, False)
    assert "True" not in on_a_new_process(configured, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"})[0]
