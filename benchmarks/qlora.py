"""QLoRA beside LoRA and beside TRL's QLoRA on GSM8K: eval loss, speed, and memory against the plan."""

import tempfile
from pathlib import Path

import rivals
import torch
from cases import job_of
from common import Timed, parser, run_job
from peft import PeftModel
from speed import resolved
from transformers import AutoModelForCausalLM

import raytrain_app

EVAL_ROWS = 48


def ours(name: str, job: dict, folder: Path) -> Timed:
    planned = raytrain_app.plan(job).peak_memory_bytes
    lines, metrics = run_job(job, folder / name)
    timed = Timed.of(lines)
    losses = f"eval loss {metrics['initial_eval_loss']:.4f} to {timed.eval_loss:.4f}"
    print(
        f"{name}: {losses}, {timed}; planned {planned >> 20:,} MiB ({planned / timed.peak_memory - 1:+.1%})", flush=True
    )
    return timed


def exports(job: dict, run: Path, held_out: list[dict]) -> None:
    merged = AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32)
    print(f"the merged export, stored in bf16: eval loss {rivals.mean_loss(merged, held_out):.4f}")
    original = AutoModelForCausalLM.from_pretrained(job["model"]["path"], dtype=torch.float32)
    adapted = PeftModel.from_pretrained(original, run / "adapter")
    print(f"the adapter on the original base: eval loss {rivals.mean_loss(adapted, held_out):.4f}")


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--steps", type=int, default=20)
    arguments = options.parse_args()
    lora = job_of("gsm8k-lora", arguments.data, arguments.steps)
    test = {"path": str(arguments.data / "gsm8k/test.jsonl"), "limit": EVAL_ROWS}
    lora["train"]["batch_size"], lora["data"]["eval"] = 8, test
    qlora = lora | {"model": lora["model"] | {"quantize": "nf4"}}
    job, steps, _ = resolved(qlora)
    _, (held_out,), _ = resolved(lora | {"data": lora["data"] | {"train": test}, "train": {"batch_size": EVAL_ROWS}})
    best = rivals.in_a_new_process(rivals.sweep, job, steps[0], False)
    with tempfile.TemporaryDirectory() as scratch:
        quantized = ours("QLoRA", qlora, Path(scratch))
        theirs = rivals.in_a_new_process(rivals.train, job, steps, best, held_out)
        print(f"TRL's QLoRA, {best}: eval loss {theirs.eval_loss:.4f}, {theirs}")
        print(
            f"   {quantized.speed / theirs.speed:.2f}x as fast; loss {quantized.eval_loss / theirs.eval_loss - 1:+.2%}"
        )
        ours("LoRA", lora, Path(scratch))
        exports(qlora, Path(scratch, "QLoRA/run"), held_out)


if __name__ == "__main__":
    main()
