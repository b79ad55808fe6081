"""On four virtual devices, against the reference."""

import math
import random
import zlib

import pytest
import torch
import transformers as tf

from raytrain_app.backends.tasks import start_worker
from raytrain_app.training.loop import accumulate_gradients
from raytrain_app.training.optim.step import Updater
from tests.support import reference
from tests.support.jobs import LORA, UNEQUAL, job_dict, read_lines, spec_of, token_rows, train_on
from tests.support.models import is_pair, save_model
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.xla

XLA = "parallel.device=xla"
ROWS = [*UNEQUAL, (70, 9)]  # the last needs a longer shape
RATES = [1e-3, 0.0, 2e-3, 1e-3, 5e-4]


def _shards(tensor):
    """The elements that each device holds, as the runtime has them."""
    from torch_xla.distributed.spmd import XLAShardedTensor

    return [shard.data.numel() for shard in XLAShardedTensor(tensor).local_shards]


def _wake_adapters(state):
    """LoRA's B starts at zero, which makes every gradient of A zero too."""
    for name, tensor in state["model"].items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        tensor.copy_(0.05 * torch.randn(tensor.shape, generator=generator))
    return state["model"]


def _steps(spec, rates, host):
    worker = start_worker(spec, host)
    updater = Updater.of(worker)
    adamw, running = updater.optimizer, worker.engine.loaded.running
    adapter = spec.job.model.lora and adamw.restore(_wake_adapters, ["model"])
    updates, examples = [], spec.train.take(range(len(spec.train)))
    for step, rate in enumerate(rates, 1):
        loss = accumulate_gradients(worker, examples, step)
        if step == 1:
            gradients = {name: gradient.cpu() for name, gradient in adamw.gradients.items()}
        updates.append(updater.step(loss, rate))
    state = [*running.parameters(), *(each.master for each in adamw.trained.values()), *adamw.gradients.values()]
    state += [moment for kind in adamw.moments.values() for moment in kind.values()]
    return {
        "adapter": adapter,
        "described": worker.engine.describe(),
        "updates": [(update.loss, update.grad_norm) for update in updates],
        "gradients": gradients,
        "state": adamw.state(),
        "shards": [(tuple(tensor.shape), _shards(tensor)) for tensor in state],
        "units": [type(each.module).__name__ for each in running.modules() if "_orig_module" in each._modules],
        "dtypes": {parameter.dtype for parameter in running.parameters()},
    }


def steps_on_xla(job, rates, *settings):
    """What `_steps` found, and the reference model that it started from."""
    (found,) = on_ranks(1, _steps, spec_of(job, XLA, "train.micro_tokens=128", *settings), rates)
    model = reference.load(job["model"]["path"])
    return found, reference.with_lora(model, 3, 5, found["adapter"]) if found["adapter"] else model


@pytest.mark.cases(ci=3)
@pytest.mark.parametrize(
    ("family", "settings", "units"),
    [
        ("llama", [], {"LlamaDecoderLayer"}),
        ("llama", [LORA, "train.recompute=all"], {"LlamaDecoderLayer"}),
        ("t5", ["train.recompute=all"], {"T5Block"}),
        ("flan-t5", [LORA, "parallel.wrap=[T5LayerFF]", "train.recompute=2"], {"T5LayerFF"}),
        ("gpt2", ["parallel.wrap=9000"], {"Conv1D", "GPT2Attention"}),
        ("gemma2", ["parallel.shard=none"], set()),
    ],
    ids=lambda value: value if isinstance(value, str) else None,
)
def test_five_steps_equal_the_reference_and_all_state_is_sharded(job_for, family, settings, units):
    job = job_for(family, ROWS)
    adam = "train.optimizer={betas: [0.7, 0.9], eps: 1e-5}"
    found, model = steps_on_xla(job, RATES, "train.weight_decay=0.1", "train.clip_norm=0.1", adam, *settings)

    rows = read_lines(job["data"]["train"])
    _, gradients = reference.gradients(model, rows)
    whole = reference.norm(gradients.values())
    assert found["gradients"].keys() == gradients.keys()
    for name, gradient in gradients.items():
        assert (found["gradients"][name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6 * whole, name
    expected = reference.train(model, [rows] * 5, RATES, weight_decay=0.1, clip_norm=0.1, betas=(0.7, 0.9), eps=1e-5)
    assert min(norm for _, norm in expected) > 0.1, "clipping is never tried"
    errors = (torch.tensor(found["updates"], dtype=torch.float64) / torch.tensor(expected) - 1).abs().amax(0)
    print(f"{family} {settings}: losses within {errors[0]:.1e}, norms within {errors[1]:.1e}")
    assert errors.max() < 1e-5
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert reference.distance(found["state"]["model"], trained) < 1e-4

    assert set(found["units"]) == units and ("packed in" in found["described"]) != is_pair(family)
    for shape, held in found["shards"]:
        quarter = math.prod(shape) // max(shape) * math.ceil(max(shape) / 4)
        assert held == [quarter if units else math.prod(shape)] * 4, shape


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(("family", "method"), [("llama", []), ("t5", [LORA])], ids=["llama", "t5 lora"])
def test_bf16_is_as_near_as_autocast_and_keeps_fp32_masters(job_for, family, method):
    job = job_for(family)
    found, model = steps_on_xla(job, [1e-6, 1e-2, 1e-2], "train.precision=bf16", *method)

    rows = read_lines(job["data"]["train"])
    (_, exact), (_, autocast) = reference.gradients(model, rows), reference.gradients(model, rows, torch.bfloat16)
    assert 1e-4 < reference.distance(found["gradients"], exact) < 2 * reference.distance(autocast, exact)
    expected = reference.train(model, [rows] * 3, [1e-6, 1e-2, 1e-2])
    assert [loss for loss, _ in found["updates"]] == pytest.approx([loss for loss, _ in expected], rel=5e-3)
    assert expected[2][0] < 0.99 * expected[1][0], "the update is too small to be seen"
    assert found["dtypes"] == {torch.bfloat16}
    assert all(not torch.equal(each, each.bfloat16().float()) for each in found["state"]["model"].values())


def test_dropout_follows_the_seed_and_is_repeated_by_recomputing(job_for):
    job, dropout = job_for("gpt2"), "model.config={resid_pdrop: 0.3, n_layer: 1}"
    plain, recomputed, reseeded = (
        steps_on_xla(job, [0.0, 0.0], dropout, other)[0] for other in ("seed=0", "train.recompute=all", "seed=1")
    )
    assert reference.distance(recomputed["gradients"], plain["gradients"]) < 1e-5
    assert len({loss for each in (plain, reseeded) for loss, _ in each["updates"]}) == 4


def test_a_packed_run_compiles_nothing_after_its_third_step(tmp_path):
    generator = random.Random(3)
    lengths = [(generator.randint(1, 20), generator.randint(1, 100 if row > 40 else 20)) for row in range(80)]
    model = save_model(tmp_path / "model", "llama", vocab_size=333)  # whose graphs no other test has compiled
    job = job_dict(tmp_path, model, token_rows(lengths))
    run = train_on(1, job, XLA, "train={batch_size: 8, schedule: cosine, warmup: 3}", "checkpoint.every=6")
    counts, computed = ([line[key] for line in run.lines] for key in ("compilations", "padded_tokens"))
    assert counts[0] > 0 and counts[3:] == [0] * 7 and len(set(computed[3:])) > 1, (counts, computed)


@pytest.mark.release
def test_a_padded_run_compiles_nothing_after_each_shapes_first_two_steps(tmp_path):
    family, method, generator = "t5", [LORA], random.Random(3)
    lengths = [(generator.randint(1, generator.choice([30, 30, 100])), generator.randint(1, 90)) for _ in range(40)]
    lengths[-2:] = [(2, 1), (2, 1)]
    model = save_model(tmp_path / "model", family, vocab_size=333)  # whose graphs no other test has compiled
    job = job_dict(tmp_path, model, rows := token_rows(lengths, is_pair(family)))
    job["data"]["eval"] = job["data"]["train"]
    settings = ["train={batch_size: 2, schedule: cosine, warmup: 3, weight_decay: 0.1}", "train.learning_rate=1e-3"]
    run = train_on(1, job, XLA, *settings, *method, "checkpoint.every=6", "eval.every=9")

    def shape(step):
        some = rows[2 * step : 2 * step + 2]
        return tuple(max(6, *(math.ceil(math.log2(len(row[key]))) for row in some)) for key in ("input_ids", "labels"))

    shapes, counts = [shape(step) for step in range(20)], [line["compilations"] for line in run.lines]
    print(f"{family}: {len(set(shapes))} shapes, compilations {counts}")
    assert len(counts) == 20 and len(set(shapes)) >= 3
    for step, line in enumerate(run.lines):
        earlier = shapes[:step].count(shapes[step])
        assert line["compilations"] == 0 if earlier >= 2 else earlier or line["compilations"] > 0, (step, counts)
        assert (line["compile_seconds"] > 0) == (line["compilations"] > 0)
        assert 0 < line["tracing_seconds"] + line["compile_seconds"] < line["seconds"]
        assert line["device_seconds"] > 0 and line["tokens"] < line["padded_tokens"]


@pytest.mark.cases(ci=2)
@pytest.mark.parametrize(
    ("family", "method"), [("gpt2", [LORA, 'model.add_tokens=["sky?"]']), ("gemma2", []), ("t5", [])]
)
def test_evaluation_and_replies_are_plain_transformers_own(job_for, family, method):
    job = job_for(family, [(125, 2), (5, 2), (9, 1), (2, 6), (3, 3)])
    job["data"]["eval"] = job["data"]["train"]
    settings = ["eval={metrics: [exact_match], max_new_tokens: 9, batch_size: 3}", "train.learning_rate=1e-2"]
    run = train_on(1, job, XLA, *settings, *method, "train.steps=6")

    model, tokenizer = reference.load(run.folder / "model"), tf.AutoTokenizer.from_pretrained(run.folder / "model")
    rows = read_lines(job["data"]["train"])
    assert run.metrics["eval_loss"] == pytest.approx(reference.loss(model, rows).item(), rel=1e-5)
    for row, generation in zip(rows, read_lines(run.folder / "generations.jsonl"), strict=True):
        prompt = row["input_ids"] if is_pair(family) else row["input_ids"][: row["labels"].count(-100)]
        room = min(9, 128 - len(prompt)) if family == "gpt2" else 9  # whose positions are a table
        output = model.generate(torch.tensor([prompt]), max_new_tokens=room, do_sample=False)
        reply = output[0, 1 if is_pair(family) else len(prompt) :]
        assert generation["text"] == tokenizer.decode(reply, skip_special_tokens=True).strip() != ""
