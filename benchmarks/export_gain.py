"""How much of a short run's gain its default export keeps, when plain `transformers` loads it in bf16.

Each run takes 10 steps on SmolLM2-135M-Instruct with default settings. The gain is the fall in the eval loss, or for
DPO and KTO the reward margin. The same weights rounded to nearest are scored for comparison.
"""

import argparse
import hashlib
import json
import tempfile
from pathlib import Path

import torch
from common import SMOL, run_job
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain_app.training.export.from_checkpoint import export_checkpoint

NOTES = Path(__file__).parents[1] / "jobs/data/notes-pairs.jsonl"
STEPS, EVAL_NOTES, BETA = 10, 16, 0.1
CASES = {"dpo": ("dpo", None), "dpo-lora": ("dpo", {}), "kto": ("kto", None), "sft": ("sft", None)}


def rows_for(objective: str, notes: list[dict]) -> list[dict]:
    if objective == "dpo":
        return [{"prompt": each["note"], "chosen": each["event"], "rejected": each["mistake"]} for each in notes]
    if objective == "kto":
        sides = (("event", True), ("mistake", False))
        return [
            {"prompt": each["note"], "completion": each[key], "label": good} for each in notes for key, good in sides
        ]
    return [{"prompt": each["note"], "completion": each["event"]} for each in notes]


@torch.no_grad()
def log_probabilities(model_path: str, notes: list[dict], compute: torch.dtype) -> tuple[torch.Tensor, int]:
    """Returns each note's right and wrong reply's log-probability, [notes, 2], and the right replies' tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model_path)
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.bfloat16).to(compute)
    values, tokens = [], 0
    for note in notes:
        question = [{"role": "user", "content": note["note"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        for key in ("event", "mistake"):
            reply = tokenizer(note[key] + "<|im_end|>")["input_ids"]
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0].double()
            values.append(logits.log_softmax(-1)[range(len(reply)), reply].sum())
            tokens += len(reply) if key == "event" else 0
    return torch.stack(values).view(-1, 2), tokens


def gain(objective: str, scored: tuple[torch.Tensor, int], base: tuple[torch.Tensor, int]) -> float:
    ratios = scored[0] - base[0]
    if objective == "sft":
        return ratios[:, 0].sum().item() / base[1]
    return BETA * (ratios[:, 0] - ratios[:, 1]).mean().item()


def digest(folder: Path) -> str:
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()[:16]


def measure(name: str, folder: Path, notes: list[dict], bases: dict) -> None:
    objective, lora = CASES[name]
    held_out, data = notes[-EVAL_NOTES:], {}
    for key, part in (("train", notes[:-EVAL_NOTES]), ("eval", held_out)):
        data[key] = str(folder / f"{key}.json")
        Path(data[key]).write_text(json.dumps(rows_for(objective, part)))
    job = {"objective": objective, "model": {"path": SMOL, "lora": lora}, "data": data, "train": {"steps": STEPS}}
    _, result = run_job(job, folder)
    run = folder / "run"
    fall = result["initial_eval_loss"] - result["eval_loss"]
    reported = fall if objective == "sft" else result["eval_rewards/margins"]
    wide = export_checkpoint(str(run), ["export.dtype=fp32"], None, None, print)["model"]
    print(f"{name}: the run gained {reported:.4f}, and exported {result['export_dtype']}")
    cases = [("export", run / "model", dtype) for dtype in bases] + [("nearest", wide, torch.float32)]
    for label, path, compute in cases:
        kept = gain(objective, log_probabilities(str(path), held_out, compute), bases[compute])
        print(f"   {label}, bf16 weights, computed in {compute}: {kept:.4f}, {kept / reported:.1%}", flush=True)
    if objective == "dpo":
        from_one = digest(run / "model")
        (run / "result.json").unlink()
        run_job(job, folder, "parallel.workers=4")
        print(f"   weights from 1 worker {from_one}, from 4 workers {digest(run / 'model')}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    names = parser.parse_args().cases
    notes = [json.loads(line) for line in NOTES.read_text().splitlines()]
    bases = {dtype: log_probabilities(SMOL, notes[-EVAL_NOTES:], dtype) for dtype in (torch.bfloat16, torch.float32)}
    noise = BETA * (bases[torch.float32][0] - bases[torch.bfloat16][0]).diff().flatten()
    error = (2 * noise.var() / len(noise)).sqrt()  # the export's and the base's errors are independent
    print(f"Computing in bf16 gives a margin on these rows a standard error of {error:.4f}")
    print(f"It moves the base's own margin by {noise.mean():.4f}", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, Path(folder), notes, bases)


if __name__ == "__main__":
    main()
