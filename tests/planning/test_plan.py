import json
import math

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from raytrain_app import JobError, plan
from raytrain_app.planning.devices import named_device
from raytrain_app.planning.display import format_plan
from raytrain_app.planning.workload import Workload
from raytrain_app.prepare import sampling
from tests.planning.llamas import llama_job
from tests.support import reference
from tests.support.commands import raytrain, write_job
from tests.support.jobs import LORA, spec_of, token_rows, train_on, write_rows

GIB = 1 << 30


@pytest.fixture
def eight(tmp_path):
    """A quarter of Llama 3 8B's blocks."""
    job = llama_job(tmp_path, "8B")
    return job | {"model": job["model"] | {"config": {"num_hidden_layers": 8}}}


@pytest.mark.slow
def test_the_command_needs_only_a_config_and_writes_nothing(eight, tmp_path):
    job = write_job(tmp_path / "job.yaml", eight | {"storage": str(tmp_path / "runs")})
    done = raytrain("plan", job, "parallel={workers: 4, context: 2, shard: data}", "--json", "--device", "H100")
    found = json.loads(done.stdout)
    assert (found["shard_groups"], found["context_groups"]) == ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    assert found["parameters"] == 8_030_261_248 - 24 * 218_112_000 and found["fits"]
    assert max(found["memory_bytes"].values()) < found["peak_memory_bytes"] < sum(found["memory_bytes"].values())
    assert found["steps"] is None and "8,192 tokens" in found["notes"][-1] and not (tmp_path / "runs").exists()


@pytest.mark.parametrize("method", [[], [LORA]], ids=["full", "lora"])
def test_steps_and_the_checkpoints_size_are_the_runs(job_for, method):
    job, settings = job_for("t5"), ["train={batch_size: 3, epochs: 2.5}", "data.eval_fraction=0.25", *method]
    planned, trained = plan(job, settings), train_on(1, job, *settings)
    assert planned.steps == len(trained.lines) == 5 and not planned.notes
    (checkpoint,) = (trained.folder / "checkpoints").iterdir()
    tensors = sum(path.stat().st_size for path in checkpoint.glob("*.distcp"))
    assert 0 < tensors - planned.checkpoint_bytes < 2000 * 4 * 70  # a header for each tensor


@pytest.mark.slow
def test_much_data_is_sampled(job_for, monkeypatch):
    rows = [{"prompt": f"sky {number:04}?", "completion": "red " * (1 + number % 7)} for number in range(4000)]
    job = job_for("llama", rows=rows)
    monkeypatch.setattr(sampling, "_MOST_TOKENISED", 2000)
    assert plan(job).steps == spec_of(job).job.train.steps == 250
    monkeypatch.setattr(sampling, "_MOST_ROWS", 100)
    assert (planned := plan(job)).steps == 250 and "estimate" in planned.notes[-1]


def test_long_rows_that_come_late_are_reckoned_with(job_for):
    short, long = token_rows([(2, 2)]), token_rows([(100, 100)])
    job, settings = job_for("llama", rows=long * 32), ["train.steps=200", "checkpoint.minutes=null"]
    wanted = plan(job, settings).memory_bytes["activations"]
    spec = spec_of(job := job_for("llama", rows=short * 2400 + long * 32), *settings, "train.micro_tokens=2048")
    assert plan(job, settings).memory_bytes["activations"] == pytest.approx(wanted, rel=0.3)
    assert [example.tokens for example in Workload.of_examples(spec.job, spec.train).heaviest] == [200] * 16


@pytest.mark.slow
def test_a_mixture_of_experts_is_planned_at_its_real_size(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    job = {"model": {"path": str(tmp_path)}, "data": {"train": "absent", "max_length": 2048}}
    found = plan(job, ["parallel.workers=64"], device="H100")
    assert found.parameters == 46_702_792_704 and "times as big" in found.notes[0] and not found.fits
    found = plan(job, ["parallel.workers=8", "model.lora={}"], device="17GiB")
    assert not found.fits and "parallel.experts=8" in found.changes[0]["overrides"]


@pytest.mark.slow
def test_traffic_follows_the_groups_across_nodes(eight):
    def sent(*overrides):
        found = plan(eight, ["parallel={workers: 8, context: 2}", "cluster.workers_per_node=4", *overrides])
        assert found.nodes == [[0, 1, 2, 3], [4, 5, 6, 7]] and "across nodes" in format_plan(found)
        return {
            name: each["across_nodes"] / total
            for name, each in found.sent_bytes.items()
            if (total := sum(each.values()))
        }

    assert sent() == pytest.approx({"parameters": 2 / 8, "gradients": 2 / 8, "keys_and_values": 0})
    assert sent("parallel.shard=node") == {"parameters": 0, "gradients": 0, "replicas": 1, "keys_and_values": 0}


def test_auto_gives_up_speed_only_as_memory_runs_out(eight):
    overrides = ["parallel.workers=8", "train.batch_size=64", "data.max_length=2048"]
    plans = [plan(eight, overrides, device=f"{gibibytes}GiB") for gibibytes in (80, 24, 15)]
    assert all(each.fits and each.peak_memory_bytes <= each.device_room_bytes for each in plans)
    chosen = [(each.settings["train.micro_tokens"], each.settings["train.recompute"]) for each in plans]
    assert chosen[0] == (16384, "none") and len(set(chosen)) == 3
    assert plan(eight, [*overrides, "train.recompute=2"], device="H200").settings["train.recompute"] == 2


def test_auto_keeps_a_frozen_base_whole_on_gpus_that_it_fits(eight):
    overrides = ["parallel.workers=8", "train.batch_size=64", "data.max_length=512", "model.lora={}"]
    ample, tight = (plan(eight, overrides, device=device) for device in ("H100", "7GiB"))
    assert (ample.settings["parallel.reshard"], tight.settings["parallel.reshard"]) == ("step", True)
    adapters = ample.trained_parameters
    assert sum(ample.sent_bytes["parameters"].values()) == pytest.approx(2 * adapters * 7 / 8, rel=0.02)
    assert ample.memory_bytes["parameters"] > 2 * (ample.parameters - adapters) > 7 * tight.memory_bytes["parameters"]


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("size", "workers", "device"), [("8B", 1, "10GiB"), ("70B", 1, "H100"), ("70B", 4, "24GiB")])
def test_qlora_is_offered_when_nothing_else_fits_these_workers_and_it_fits(tmp_path, size, workers, device):
    job, settings = llama_job(tmp_path, size), [f"parallel.workers={workers}", "data.max_length=2048"]
    found = plan(job, settings, device=device)
    *exact, qlora = found.changes
    assert {"model.lora={}", "model.quantize=nf4"} <= set(qlora["overrides"]) and qlora["changes_result"]
    assert format_plan(found).count("(QLoRA, which changes the result)") == 1
    assert not any(change["changes_result"] for change in exact)
    print(size, device, qlora, found.device_room_bytes)
    assert qlora["peak_memory_bytes"] <= found.device_room_bytes


def test_each_change_that_is_offered_makes_it_fit(eight):
    settings = ["parallel={workers: 2, shard: none}", "train.recompute=none"]
    found = plan(eight, settings, device="L4")
    assert not found.fits and "does not fit L4" in format_plan(found)
    offered = [" ".join(change["overrides"]) for change in found.changes]
    assert "offload=true" in offered[0] and "parallel.workers=4" in offered[1] and "model.lora" in offered[2]
    for change in found.changes:
        changed = plan(eight, [*settings, *change["overrides"]], device="L4")
        assert changed.fits and changed.peak_memory_bytes == pytest.approx(change["peak_memory_bytes"], rel=0.1)


@pytest.mark.parametrize(
    ("text", "gibibytes"),
    [
        ("a100", 79),
        ("NVIDIA A100-SXM4-40GB", 39),
        ("a100 40g", 39),
        ("A100-40", 39),
        ("NVIDIA H100 80GB HBM3", 79),
        ("h100_nvl", 93),
        ("NVIDIA GeForce RTX 4090", 24),
        ("NVIDIA RTX A6000", 47),
        ("Tesla V100-SXM2-32GB", 32),
        ("A10G", 22),
        ("24 GiB", 24),
        ("1.5Ti", 1536),
        ("80GB", 74.5),
    ],
)
def test_a_device_is_named_as_people_and_drivers_name_it(text, gibibytes):
    assert named_device(text).memory / GIB == pytest.approx(gibibytes, abs=0.1)


def test_what_training_would_refuse_is_refused(job_for):
    for job, overrides, device, message in [
        (job_for("llama"), [], "H10", "--device: H10 is not a known GPU.*did you mean"),
        (job_for("llama"), ["train.precision=bf16"], "T4", "have no bf16"),
        (job_for("llama"), ["parallel.workers=100000"], None, "65,536 at most"),
        (job_for("bloom"), ["parallel.context=2"], None, "can't be split exactly"),
        (job_for("gpt2"), ["data.max_length=500"], None, "the model has 128 positions"),
    ]:
        with pytest.raises(JobError, match=message):
            plan(job, overrides, device=device)


def test_offloaded_shards_count_as_the_powers_of_two_that_pinning_gives_them(tmp_path):
    """With the widths of Qwen2.5-32B, none of which is a power of two."""
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_attention_heads": 40, "num_hidden_layers": 2}
    job = llama_job(tmp_path, "8B")
    job["model"]["config"] = sizes
    found = plan(job, ["parallel={workers: 8, offload: true}", "data.max_length=64"], device="H100")

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path, **sizes, head_dim=128))
    shards = [parameter.chunk(8)[0].nbytes for parameter in model.parameters()]
    pinned = 2 * sum(2 ** math.ceil(math.log2(size)) for size in shards)  # the parameters and their gradients
    assert pinned > 1.5 * 2 * sum(shards)
    # AdamW's two moments are not pinned, and a checkpoint copies them and the parameters.
    assert found.host_memory_bytes == pytest.approx(pinned + (2 + 3) * sum(shards), rel=1e-4)
    assert found.pod.memory["workers"] == 8 * found.host_memory_bytes


def test_flash_attentions_backward_buffers_over_repeated_prefixes_are_counted(tmp_path):
    """For each repeated key it writes a key's and a value's gradient for all 32 query heads, not the 8 key heads."""

    def activations(device):
        settings = ["train={batch_size: 64, micro_tokens: 16384, recompute: all, precision: bf16}"]
        settings += ["model.config={num_hidden_layers: 2}", f"data.train={rows}", f"parallel.device={device}"]
        return plan(llama_job(tmp_path, "8B"), settings).memory_bytes["activations"]

    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [5] * 3000 + [6 + n] * 10} for n in range(64)])
    per_head = 64 * 3010 * 2 * 128 * 2  # keys, their two gradients, the head size, and bf16
    assert activations("cuda") - activations("cpu") == pytest.approx((32 + 8) * per_head, rel=0.05)


def test_the_time_follows_the_arithmetic_and_the_devices_and_says_so(job_for):
    def planned(device, *more):
        return plan(job_for("llama"), ["train.steps=1000000", "train.recompute=none", *more], device=device)

    one = planned("H100", "train.precision=bf16")
    rows = token_rows()
    model = reference.load(job_for("llama")["model"]["path"])
    in_layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    tokens, targets = sum(len(row["labels"]) for row in rows), sum(x != -100 for row in rows for x in row["labels"])
    at_least = 6e6 * (tokens * in_layers + targets * model.lm_head.weight.numel()) / (0.35 * 989e12)
    assert 0.95 * at_least < one.seconds < 2 * at_least and "35% of the 989 TFLOP/s" in one.seconds_basis
    assert planned("H100", "train.precision=bf16", "parallel.workers=4").seconds == pytest.approx(one.seconds / 4)
    assert planned("24GiB").seconds is None and "as measured on this machine" in planned(None).seconds_basis
