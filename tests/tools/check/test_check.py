"""`raytrain check` passes where all is sound, and names what is broken on purpose."""

import errno
import json
import os
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import pytest
import torch.distributed as dist

from raytrain_app import RunError
from raytrain_app.backends import backend_for
from raytrain_app.backends.fsdp.optimizer import FsdpOptimizer
from raytrain_app.generation.paged.passes import Prefill
from raytrain_app.launch import check as launching
from raytrain_app.model.packed.attention import portable
from raytrain_app.parallel import compat
from raytrain_app.storage.location import Location
from raytrain_app.tools.check import transport
from raytrain_app.training.export import files as export_files
from raytrain_app.training.online.starting_weights import StartingWeights
from tests.support.classifiers import MULTI, REGRESSION, labelled_job
from tests.support.commands import raytrain, write_job
from tests.support.jobs import LORA
from tests.support.models import save_model
from tests.support.ranks import on_ranks

ALL = ["storage", "workers", "matmul", "shard group", "context group", "transport", "fp32"]
ALL += ["generate fp32", "resume", "export"]


def breaking(broken, task, spec, host):
    with broken():
        return task(spec, host)


@dataclass
class OnRanks:
    """A launcher of real processes that are kept from test to test."""

    broken: object = nullcontext

    def once(self, function):
        return function()

    def run(self, task, spec, report):
        results = on_ranks(spec.job.parallel.workers, breaking, self.broken, task, spec)
        assert all(each == results[0] for each in results)
        return results[0]


def checked(storage, *arguments, launcher=None):
    settings = [f"storage={storage}", "parallel.workers=2", "parallel.context=2", "train.precision=fp32"]
    job = launching.job_to_check([*arguments[:1], *settings, *arguments[1:]])
    return {check.name: check for check in launching.check_with(job, launcher or OnRanks(), lambda _: None)}


def failures(checks):
    assert all(check.advice for check in checks.values() if not check.ok)
    return [name for name, check in checks.items() if not check.ok]


@pytest.mark.slow
@pytest.mark.parity
def test_a_jobs_own_model_method_and_precision_pass_with_no_weights_or_data(tiny, tmp_path):
    (config_only := tmp_path / "t5").mkdir()
    config = json.loads(Location.of(f"{tiny('t5')}/config.json").read_bytes()) | {"dropout_rate": 0.1}
    (config_only / "config.json").write_text(json.dumps(config))
    job = write_job(tmp_path / "a=b.yaml", {"model": {"path": str(config_only)}, "data": {"train": "missing.jsonl"}})
    checks = checked(tmp_path / "runs", job, LORA, "train.precision=bf16")
    assert list(checks) == [*ALL[:6], "bf16", "fp32", "generate bf16", *ALL[7:]] and not failures(checks)
    assert "(packed, context 2, recomputation, LoRA)" in checks["bf16"].detail
    assert checks["bf16"].figures["gradient_error"] > 100 * checks["fp32"].figures["gradient_error"]
    assert not list((tmp_path / "runs").iterdir())


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("title", "family", "settings"),
    [
        ("DPO", "llama", ["objective={kind: dpo, reference: absent/model}", LORA, "train.precision=bf16"]),
        ("KTO", "gpt2", ["objective=kto"]),
        ("Reward modelling", "t5", ["objective=reward", LORA]),
        ("Distillation", "llama", ["objective=distill", "objective.teacher=TEACHER", "objective.temperature=2"]),
    ],
)
def test_the_jobs_objective_is_the_one_that_is_checked(tiny, tmp_path, title, family, settings):
    settings = [setting.replace("TEACHER", tiny("gemma2")) for setting in settings]
    checks = checked(tmp_path, f"model.path={tiny(family)}", *settings)
    assert "export" in checks and not failures(checks) and f"({title}, packed" in checks["fp32"].detail


GRPO = "objective={kind: grpo, rewards: ['absent:reward', {model: absent}], tools: ['absent:tool'], max_turns: 2}"


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", ["objective.loss=gspo", "objective.beta=0.5", "sampling.temperature=0.7"]),
        ("qwen3", ["objective.beta=0.1", "objective.updates=2", LORA, "train.precision=bf16"]),
        ("t5", ["objective.loss=cispo", "objective.scale_rewards=none"]),
        ("gpt2", ["objective.loss=grpo", LORA, "model.quantize=nf4"]),
        ("qwen3.5-moe", ["objective.loss=dr_grpo", "parallel.experts=2", "train.balancing_loss=0.5"]),
    ],
)
def test_grpo_is_checked_with_the_jobs_loss_and_without_the_users_code(tiny, tmp_path, family, settings):
    checks = checked(tmp_path, f"model.path={tiny(family)}", GRPO, *settings)
    assert "export" in checks and not failures(checks), list(map(str, checks.values()))
    assert "(GRPO" in checks["fp32"].detail and "the samples are the same" in checks["resume"].detail
    assert ("KL term" in checks["fp32"].detail) == any("beta" in setting for setting in settings)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    "settings",
    [
        [LORA, "model.quantize=nf4", "model.lora.dora=true", "model.lora.also_train=[lm_head]", "train.optimizer=muon"],
        ["model.freeze=[layers.9]", "train.optimizer={kind: adamw8bit, betas: [0.9, 0.95]}"],
    ],
    ids=["qdora", "frozen"],
)
def test_it_covers_the_jobs_tuning_method_and_optimizer(tmp_path, settings):
    model = save_model(tmp_path / "base", "llama", num_hidden_layers=2 if LORA in settings else 10)
    job = write_job(tmp_path / "job.yaml", {"model": {"path": model}, "data": {"train": "missing.jsonl"}})
    checks = checked(tmp_path / "runs", job, *settings)
    assert list(checks) == ALL and not failures(checks)
    assert ("4-bit base" in checks["fp32"].detail) == (LORA in settings)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3.5-moe", ["train.balancing_loss=0.5"]),
        ("gpt-oss-8", [LORA, "model.lora.experts=true", "model.quantize=nf4"]),
    ],
)
def test_it_covers_divided_experts_their_balancing_loss_and_their_adapters(tiny, tmp_path, family, settings):
    checks = checked(tmp_path, f"model.path={tiny(family)}", "parallel.experts=2", *settings)
    assert {"expert group", "export"} <= checks.keys() and not failures(checks)
    assert "packed, context 2, experts 2" in checks["fp32"].detail
    assert ("balancing loss" in checks["fp32"].detail) == (LORA not in settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"), [("bert", []), ("resnet", ["parallel.context=1", "model.batch_norm=batch"])]
)
def test_it_covers_classifiers(tiny_base, tmp_path, family, settings):
    checks = checked(tmp_path, f"model.path={tiny_base(family)}", "objective=classify", *settings)
    assert "export" in checks and not failures(checks) and "(Classification" in checks["fp32"].detail
    assert ("batch statistics" in checks["fp32"].detail) == bool(settings)


@pytest.mark.release
@pytest.mark.parametrize(("family", "problem"), [("bert", REGRESSION), ("bert", MULTI), ("vit", MULTI)])
def test_it_covers_the_loss_that_the_labels_choose(tiny_base, tmp_path, family, problem):
    data = labelled_job(tmp_path, tiny_base(family), problem)["data"]["train"]
    settings = [f"model.path={tiny_base(family)}", "objective=classify", f"data.train={data}", "parallel.context=1"]
    checks = checked(tmp_path, *settings)
    assert "export" in checks and not failures(checks)
    assert {REGRESSION: "(Regression", MULTI: "(Multi-label"}[problem] in checks["fp32"].detail


def a_collective_that_drops_a_term():
    real = compat.reduce_scatter
    return patch.object(compat, "reduce_scatter", lambda out, whole, group: real(out, whole * dist.get_rank(), group))


def a_mask_that_shows_the_next_token():
    return patch.object(portable, "is_hidden", lambda offsets, causal, window: offsets > 1)


def a_cache_that_loses_the_end_of_a_shared_prefix():
    return patch.object(Prefill, "copy", lambda *_: None)


def storage_that_is_full_on_one_node():
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return patch.object(Location, "write_bytes", side_effect=full) if dist.get_rank() == 1 else nullcontext()


def storage_that_loses_a_byte():
    real = Location.write_bytes
    return patch.object(Location, "write_bytes", lambda location, content: real(location, content[:-1]))


def an_optimizer_that_is_not_restored():
    real = FsdpOptimizer.restore
    return patch.object(FsdpOptimizer, "restore", lambda adamw, fill, parts: real(adamw, fill, ["model"]))


def an_export_of_the_wrong_weights():
    return patch.object(export_files, "_finite", lambda name, tensor: tensor * 0.9)


@pytest.mark.cases(fast=0, ci=3)
@pytest.mark.parametrize(
    ("broken", "name", "said"),
    [
        (a_collective_that_drops_a_term, "shard group", "reduce-scatter gives wrong values on worker 0"),
        (a_mask_that_shows_the_next_token, "fp32", "Don't train here"),
        (storage_that_is_full_on_one_node, "storage", "No space left on device"),
        (storage_that_loses_a_byte, "storage", "came back changed"),
        (a_cache_that_loses_the_end_of_a_shared_prefix, "generate fp32", "Don't predict or generate here"),
        pytest.param(an_optimizer_that_is_not_restored, "resume", "from an unbroken run", marks=pytest.mark.slow),
        pytest.param(an_export_of_the_wrong_weights, "export", "plain transformers", marks=pytest.mark.slow),
    ],
)
def test_what_is_broken_on_the_workers_fails_its_own_check_first(tmp_path, broken, name, said):
    checks = checked(tmp_path, launcher=OnRanks(broken))
    assert failures(checks)[0] == name and said in str(checks[name]) and str(checks[name]).startswith("FAILED")


def a_reference_that_is_the_current_model():
    return patch.object(StartingWeights, "_swap", lambda _: None)


@pytest.mark.release
@pytest.mark.parametrize(
    ("broken", "name"),
    [
        (a_reference_that_is_the_current_model, "fp32"),
        (an_optimizer_that_is_not_restored, "resume"),
        (an_export_of_the_wrong_weights, "export"),
    ],
)
def test_what_is_broken_under_grpo_fails_its_own_check_first(tmp_path, broken, name):
    checks = checked(tmp_path, "objective={kind: grpo, beta: 0.1}", launcher=OnRanks(broken))
    assert failures(checks)[0] == name and checks[name].advice != "Mend that, and check again."


def test_a_mask_that_is_wrong_everywhere_is_not_taken_for_a_model_that_cannot_be_packed(tmp_path):
    with a_mask_that_shows_the_next_token():
        assert failures(checked(tmp_path, "parallel.context=1")) == ["attention"]


def test_when_the_workers_fail_the_checks_so_far_are_kept_and_so_is_the_log(tmp_path):
    class Dying(OnRanks):
        def run(self, task, spec, report):
            report(launching.Checking("", "resume", (launching.Check("storage", True, "fine"),)))
            raise RunError("Worker 1 was killed.")

    checks = checked(tmp_path, launcher=Dying())
    assert list(checks) == ["storage", "resume"] and failures(checks) == ["resume"]
    assert str(next(tmp_path.iterdir())) in checks["resume"].advice


def test_nccls_log_says_which_transports_it_chose():
    def channel(ending):
        return f"node-1:71:90 [1] NCCL INFO Channel 03/0 : 1[1] -> 2[0] {ending}\n"

    fast = channel("via P2P/CUMEM/read") + channel("[send] via NET/AWS Libfabric/2/GDRDMA")
    assert transport.transports_in(fast) == {"P2P", "NET/AWS Libfabric with GPUDirect RDMA"}
    assert transport.transport_check(transport.transports_in(fast), 16).advice is None
    slow = transport.transports_in(channel("via SHM/direct/direct") + channel("[receive] via NET/Socket/0"))
    assert "TCP (NET/Socket), shared memory (SHM). If the nodes have" in str(transport.transport_check(slow, 16))


def test_a_gpus_worker_is_told_to_log_where_the_check_reads(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    monkeypatch.setenv("NCCL_DEBUG_FILE", f"{tmp_path}/nccl-%p.log")
    (mine := tmp_path / f"nccl-{os.getpid()}.log").write_text("logged")
    with transport.nccl_logging():
        assert backend_for("cuda").environment("cuda") == {
            "NCCL_DEBUG": "INFO",
            "NCCL_DEBUG_FILE": f"{tmp_path}/nccl-%p.log",
        }
        assert transport.own_log() == "logged"
    assert os.environ["NCCL_DEBUG"] == "WARN" and mine.exists()


@pytest.mark.release
def test_the_command_passes_on_four_ray_workers_and_object_storage(s3):
    done = raytrain(
        "check", "parallel.workers=4", "parallel.context=2", "train.precision=fp32", f"storage={s3('runs')}", "--json"
    )
    found = json.loads(done.stdout)
    assert done.returncode == 0 and found["ok"] is True and [check["name"] for check in found["checks"]] == ALL
    assert found["checks"][3]["figures"]["all_gather_bytes_per_second"] > 0
    assert not [info for info in Location.of(s3("runs")).listing(recursive=True).values() if info.is_file]


@pytest.mark.release
def test_the_command_prints_a_line_for_a_failure_and_exits_1(tmp_path):
    (tmp_path / "file").write_text("mine")
    done = raytrain("check", f"storage={tmp_path}/file/runs")
    assert done.returncode == 1 and done.stdout.startswith("FAILED storage") and done.stdout.count("\n") == 1
    assert "Traceback" not in done.stderr and (tmp_path / "file").read_text() == "mine"
