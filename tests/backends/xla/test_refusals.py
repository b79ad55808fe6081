"""What needs no PyTorch/XLA to be found out."""

import pytest

from raytrain_app import JobError
from raytrain_app.backends import backend_for
from tests.support.commands import raytrain, write_job
from tests.support.jobs import spec_of


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("parallel.context=2", "parallel.context: xla has no context parallelism; use 1"),
        ("parallel.workers=[1, 4]", "parallel.workers: a slice can't grow or shrink"),
        ("parallel.offload=true", "parallel.offload: "),
        ("train.optimizer={kind: muon}", "train.optimizer: xla has only"),
        ("model={path: a/b, lora: {}, quantize: nf4}", "model.quantize: bitsandbytes has no 4-bit kernels for xla"),
        ("objective=dpo", "parallel.device: xla does not run dpo; use cpu or cuda"),
        ("train.precision=fp16", "train.precision: .* use bf16 or fp32"),
    ],
)
def test_what_it_cannot_do_is_refused(job_for, setting, reason):
    with pytest.raises(JobError, match=reason):
        spec_of(job_for("llama"), "parallel.device=xla", setting)


@pytest.mark.slow
def test_without_its_libraries_the_command_exits_2_and_writes_nothing(job_for, tmp_path):
    done = raytrain("train", write_job(tmp_path / "job.yaml", job_for("llama")), "parallel.device=xla")
    assert done.returncode == 2 and not (tmp_path / "runs/job").exists()
    assert "needs torch and torch_xla 2.9" in done.stderr and "no torch_xla" in done.stderr and "[xla]" in done.stderr


def test_a_torch_xla_beside_another_torch_is_not_imported(job_for, tmp_path, monkeypatch):
    (installed := tmp_path / "site/torch_xla-2.9.0.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: torch_xla\nVersion: 2.9.0\n")
    monkeypatch.syspath_prepend(installed.parent)
    with pytest.raises(JobError, match=r"here are torch 2\.1\d\S* and torch_xla 2\.9\.0"):
        spec_of(job_for("llama"), "parallel.device=xla")


@pytest.mark.parametrize(("hardware", "taken"), [(None, {"TPU": 4}), ("TPU", {"TPU": 4}), ("CPU", {})])
def test_the_worker_takes_all_of_a_hosts_chips(hardware, taken, monkeypatch):
    monkeypatch.delenv("PJRT_DEVICE", raising=False)
    if hardware:
        monkeypatch.setenv("PJRT_DEVICE", hardware)
    assert backend_for("xla").accelerators("xla", [{"CPU": 2}, {"CPU": 96, "TPU": 4}]) == taken
    assert backend_for("xla").accelerators("xla", [{"CPU": 2}]) == {}
    assert backend_for("xla").accelerators("xla", [{"CPU": 2}], may_grow=True) == dict.fromkeys(taken, 1)
