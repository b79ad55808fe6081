"""The XLA back end on four virtual devices: padding and compilations on GSM8K, and attention's memory.

Run it in the XLA environment, with PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 TPU_SKIP_MDS_QUERY=1.
"""

import math
import multiprocessing
import resource
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers as tf
from common import SMOL, parser, run_job

from raytrain_app import load_job
from raytrain_app.backends.xla.shapes import Shapes
from raytrain_app.job.run_folder import RunFolder
from raytrain_app.planning.workload import Workload
from raytrain_app.prepare.run import prepare_run

HEADS, HEAD_DIM = 8, 64


def padding(data: Path, steps: int) -> None:
    """Padding depends on the tokenizer and not on the weights, so the model is a narrow copy."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = tf.AutoConfig.from_pretrained(
            SMOL, hidden_size=18, head_dim=2, intermediate_size=8, num_hidden_layers=1
        )
        tf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        tf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "model")
        for batch_size in (16, 32):
            job = {
                "model": {"path": str(folder / "model")},
                "data": {"train": str(data / "gsm8k/train.jsonl"), "prompt": "{question}", "completion": "{answer}"},
                "train": {"batch_size": batch_size, "steps": steps},
                "parallel": {"device": "xla"},
            }
            lines, _ = run_job(job, folder / str(batch_size))
            tokens, computed = (sum(line[key] for line in lines) for key in ("tokens", "padded_tokens"))
            loaded = load_job(job | {"storage": scratch, "name": f"padded-{batch_size}"})
            spec, shapes = prepare_run(loaded, RunFolder.of(loaded), lambda _: None), Shapes(4, 2048, batch_size, None)
            packs = [
                pack for step in Workload.of_examples(spec.job, spec.train).first_steps for pack in shapes.packs(step)
            ]
            unpacked = 1 - tokens / sum(math.prod(shapes.shape_of(pack)) for pack in packs)
            print(f"batch {batch_size}: padding {1 - tokens / computed:.1%} packed, {unpacked:.1%} with a row each")
            print("  compilations in each step:", *(line["compilations"] for line in lines), flush=True)


def attention_bytes(kernel: str, length: int) -> int:
    """Returns how much a forward and a backward pass raise the process's peak memory, for each device's one row."""
    import torch_xla
    import torch_xla.core.xla_model as xm
    from transformers.models.llama.modeling_llama import eager_attention_forward

    from raytrain_app.backends.xla import blockwise
    from raytrain_app.backends.xla.devices import Devices
    from raytrain_app.model.attention.spans import Scoring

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
    options.add_argument("part", choices=["padding", "memory"])
    options.add_argument("--steps", type=int, default=30)
    arguments = options.parse_args()
    padding(arguments.data, arguments.steps) if arguments.part == "padding" else memory()
