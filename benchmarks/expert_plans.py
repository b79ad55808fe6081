"""What `raytrain plan` says of Qwen3-30B-A3B and gpt-oss-120b on H100s, with and without expert parallelism.

The models are given by their configs alone. Every GPU gets four examples of 4,096 tokens in a step.
"""

import tempfile
from itertools import product

import transformers as tf

from raytrain_app import plan

_QWEN = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
_QWEN |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
CONFIGS = {"Qwen3-30B-A3B": tf.Qwen3MoeConfig(**_QWEN), "gpt-oss-120b": tf.GptOssConfig()}
METHODS = {"full": [], "QLoRA": ["model.lora={rank: 8, experts: true}", "model.quantize=nf4"]}


def main() -> None:
    print("Model, method, GPUs, experts, peak GiB, fits, micro_tokens and recompute, GiB sent within + across nodes")
    for name, config in CONFIGS.items():
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            job = {"model": {"path": folder}, "data": {"train": f"{folder}/absent.jsonl", "max_length": 4096}}
            for method, workers, experts in product(METHODS, (8, 64), (1, 8)):
                if method == "QLoRA" and (workers > 8 or "Qwen" in name):
                    continue
                layout = [
                    f"parallel.workers={workers}",
                    f"parallel.experts={experts}",
                    f"train.batch_size={4 * workers}",
                ]
                found = plan(job, [*METHODS[method], *layout], device="H100")
                chosen = ", ".join(str(found.settings[f"train.{key}"]) for key in ("micro_tokens", "recompute"))
                sent = [
                    sum(each[where] for each in found.sent_bytes.values()) for where in ("within_nodes", "across_nodes")
                ]
                cells = [
                    name,
                    method,
                    workers,
                    experts,
                    f"{found.peak_memory_bytes / 2**30:.1f}",
                    "yes" if found.fits else "no",
                ]
                print(
                    "|",
                    " | ".join(map(str, [*cells, chosen, " + ".join(f"{each / 2**30:.0f}" for each in sent)])),
                    "|",
                    flush=True,
                )


if __name__ == "__main__":
    main()
