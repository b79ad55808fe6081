"""The XLA back end on four virtual devices: padding and compilations on GSM8K, and attention's memory.

Run it in the XLA environment, with PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 TPU_SKIP_MDS_QUERY=1.
"""

import math
import multiprocessing
import resource
import tempfile
from itertools import chain
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers as tf
from common import SMOL, parser, run_job

from raytrain_app import load_job
from raytrain_app.backends.xla.engines.rows import RowShapes
from raytrain_app.backends.xla.engines.shapes import Shapes
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.prepare.run import prepare_run
from raytrain_app.run.folder import RunFolder

HEADS, HEAD_DIM = 8, 64


def job_of(data: Path, model: str, **train: int) -> dict:
    rows = {"train": str(data / "gsm8k/train.jsonl"), "prompt": "{question}", "completion": "{answer}"}
    return {"model": {"path": model}, "data": rows, "train": train}


def padding(data: Path) -> None:
    """Counts the tokens of an epoch's micro-batches, with the empty ones of a packed run's first two steps."""
    with tempfile.TemporaryDirectory() as scratch:
        job = load_job(job_of(data, SMOL) | {"storage": scratch, "name": "padding"})
        examples = prepare_run(job, RunFolder.of(job), lambda _: None).train
        for batch_size in (16, 32, 64):
            sampler = sampler_for(job.derived(train={"batch_size": batch_size}), examples.rows_by_source())
            steps = [examples.take_rows(sampler.rows(step + 1)) for step in range(sampler.steps_per_epoch)]
            lengths = [[example.tokens for example in step] for step in steps]
            rows = RowShapes.fitted(lengths[: 2048 // batch_size], max(map(max, lengths)), 4, 2048)
            packed = [[pack.shape for pack in rows.packs(step)] for step in steps]
            packed += [set(rows.shapes) - set(step) for step in packed[:2]]
            shapes = Shapes(4, 2048, batch_size, None)
            padded = [map(shapes.shape_of, shapes.packs(step)) for step in steps]
            shares = (1 - sum(map(sum, lengths)) / sum(map(math.prod, chain(*each))) for each in (packed, padded))
            print("batch {}: padding {:.1%} packed, {:.1%} with a row each".format(batch_size, *shares), rows.shapes)


def compilations(data: Path) -> None:
    """The shapes depend on the tokenizer and not on the weights, so the model is a narrow copy."""
    with tempfile.TemporaryDirectory() as folder:
        config = tf.AutoConfig.from_pretrained(
            SMOL, hidden_size=18, head_dim=2, intermediate_size=8, num_hidden_layers=1
        )
        tf.AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/model")
        tf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(f"{folder}/model")
        lines, _ = run_job(
            job_of(data, f"{folder}/model", batch_size=16, steps=20), Path(folder, "runs"), "parallel.device=xla"
        )
    print("compilations in each step:", *(line["compilations"] for line in lines))


def attention_bytes(kernel: str, length: int) -> int:
    """Returns how much a forward and a backward pass raise the process's peak memory, for each device's one row."""
    import torch_xla
    import torch_xla.core.xla_model as xm
    from transformers.models.llama.modeling_llama import eager_attention_forward

    from raytrain_app.backends.xla.attention import blockwise
    from raytrain_app.backends.xla.devices import Devices
    from raytrain_app.model.packed.attention.spans import Scoring

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    devices, layer = Devices.start("all"), torch.nn.Module()
    layer.num_key_value_groups = 1

    def run() -> None:
        if kernel == "eager":
            mask = torch.full((length, length), -1e9, device=torch_xla.device()).triu(1)
            output = eager_attention_forward(layer, *inputs, mask, HEAD_DIM**-0.5)[0]
        else:
            output = blockwise.attend(*inputs, segments, Scoring(HEAD_DIM**-0.5))
        output.square().sum().backward()
        del output
        torch_xla.sync()
        xm.wait_device_ops()

    inputs = [devices.batch(np.ones((4, HEADS, length, HEAD_DIM), np.float32)).requires_grad_() for _ in range(3)]
    segments = devices.batch(np.zeros((4, length), np.int64))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run()
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 4


def memory() -> None:
    for length in (1024, 4096, 8192):
        for kernel in ("eager", "blockwise")[length > 4096 :]:  # eager would not fit in memory
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(
                    f"{length} tokens, {kernel}: {pool.apply(attention_bytes, (kernel, length)) >> 20:,} MiB",
                    flush=True,
                )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("part", choices=["padding", "compilations", "memory"])
    arguments = options.parse_args()
    {"padding": padding, "compilations": compilations, "memory": lambda _: memory()}[arguments.part](arguments.data)
