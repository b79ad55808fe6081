"""DPO and reward modelling beside TRL, and distillation beside supervised tuning, with SmolLM2 in fp32 on a CPU."""

import json
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import preference_rivals as rival
import torch
import torch.nn.functional as F
from common import SMOL, parser, run_job
from rivals import in_a_new_process
from transformers import AutoModelForCausalLM

import raytrain_app
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.examples import micro_batch_groups
from raytrain_app.prepare.run import prepare_run
from raytrain_app.run.folder import RunFolder
from raytrain_app.training.spec import RunSpec

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SHORT, LONG = "preference/instruction-data-with-preference.json", "preference/dpo_en_demo.json"


def job_of(objective: object, file: Path, steps: int, batch_size: int = 16) -> dict:
    return {
        "objective": objective,
        "model": {"path": SMOL},
        "data": {"train": str(file), "shuffle": False},
        "train": {"steps": steps, "batch_size": batch_size, "schedule": "constant", "warmup": 0, "precision": "fp32"},
        "parallel": {"workers": 1, "device": "cpu"},
    }


def resolved(job: dict, folder: str) -> RunSpec:
    loaded = raytrain_app.load_job({**job, "storage": folder})
    return prepare_run(loaded, RunFolder.of(loaded), lambda _: None)


def as_rows(examples: list, kind: str) -> list[dict]:
    """Returns the pairs in TRL's columns. A reward model's have the prompt inside them."""
    rows = []
    for chosen, rejected in micro_batch_groups(examples):
        row = {"chosen_ids": chosen.input_ids, "rejected_ids": rejected.input_ids}
        if kind == "dpo":
            prompt, reply = chosen.last_turn()
            row = {"prompt_ids": prompt, "chosen_ids": reply, "rejected_ids": rejected.last_turn()[1]}
        rows.append({name: tokens.tolist() for name, tokens in row.items()})
    return rows


def steps_of(spec: RunSpec, kind: str) -> list[list[dict]]:
    order = sampler_for(spec.job, spec.train.rows_by_source())
    return [as_rows(spec.train.take_rows(order.rows(step + 1)), kind) for step in range(spec.job.train.steps)]


def ours(job: dict) -> rival.Outcome:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.yaml").write_text(json.dumps({**job, "storage": folder}))
        command = [sys.executable, "-m", "raytrain_app", "train", f"{folder}/run.yaml"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert not done.returncode, done.stderr
        lines = [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
    reference = sum(map(float, re.findall(r"reference's pass took ([\d.]+) s", done.stderr)))
    seconds = reference + sum(line["seconds"] for line in lines)
    return rival.Outcome(lines, seconds, lines[-1]["peak_memory_bytes"], json.loads(done.stdout)["metrics"])


def largest_difference(first: rival.Outcome, second: rival.Outcome, steps: int = 5) -> str:
    pairs = list(zip(first.lines, second.lines, strict=True))[:steps]
    names = ("loss", "rewards/chosen", "rewards/rejected")
    return ", ".join(f"{name} {max(abs(a[name] - b[name]) for a, b in pairs):.1e}" for name in names)


def speed(job: dict, batches: list[int], repeats: int) -> None:
    """Sweeps TRL's settings on one step, and then runs both trainers in turn. Start-up and loading are not timed."""
    with tempfile.TemporaryDirectory() as folder:
        spec = resolved(job, folder)
        steps = steps_of(spec, "dpo")

    def tried(setting: rival.Setting) -> float:
        seconds = in_a_new_process(rival.train, spec.job, "dpo", steps[:1], setting).seconds
        print(f"   sweep: {setting}: {seconds:.1f} s a step", flush=True)
        return seconds

    times = {setting: tried(setting) for setting in map(rival.Setting, batches)}
    resident = rival.Setting(min(times, key=times.get).batch, precompute=False)
    times[resident] = tried(resident)
    best, ratios = min(times, key=times.get), []
    for _ in range(repeats):
        own, theirs = ours(job), in_a_new_process(rival.train, spec.job, "dpo", steps, best)
        ratios.append(theirs.seconds / own.seconds)
        for name, each in (("raytrain", own), (f"TRL, {best}", theirs)):
            print(f"{name}: {each.seconds:.1f} s, {each.peak_memory >> 20:,} MiB", flush=True)
    print(f"{statistics.median(ratios):.2f}x as fast ({', '.join(f'{ratio:.2f}' for ratio in ratios)})")
    print(f"largest differences: {largest_difference(own, theirs)}")


def split(file: Path, folder: str, keep_ties: bool = False) -> dict:
    """Returns a data section with the file's first 320 pairs, and its last 100 held out."""
    rows = [row for row in json.loads(file.read_text()) if keep_ties or row["chosen"] != row["rejected"]]
    for name, part in (("train", rows[:320]), ("eval", rows[-100:])):
        Path(folder, f"{name}.json").write_text(json.dumps(part))
    return {"train": f"{folder}/train.json", "eval": f"{folder}/eval.json", "shuffle": False}


def accuracy(data: Path, kinds: list[str]) -> None:
    for kind in kinds:
        metric = {"dpo": "eval_rewards/accuracies", "reward": "eval_accuracy"}[kind]
        with tempfile.TemporaryDirectory() as folder:
            job = job_of(kind, data / SHORT, 20) | {"data": split(data / SHORT, folder)}
            spec = resolved(job, folder)
            held_out = as_rows(spec.eval.take(range(len(spec.eval))), kind)
            own = ours(job)
            theirs = in_a_new_process(rival.train, spec.job, kind, steps_of(spec, kind), rival.Setting(4), held_out)
        for name, each in (("raytrain", own), ("TRL", theirs)):
            print(f"{kind}, {name}: accuracy {each.evaluation[metric]:.2f}, loss {each.evaluation['eval_loss']:.4f}")
        if kind == "dpo":
            print(f"largest differences in five steps: {largest_difference(own, theirs)}", flush=True)


@torch.no_grad()
def divergences(paths: dict[str, str], examples: list) -> None:
    """Prints each model's mean divergence from the teacher over the targets, by plain transformers."""

    def log_probabilities(path: str) -> torch.Tensor:
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        logits = (model(torch.tensor(each.input_ids).long()[None]).logits[0] for each in examples)
        scored = [found[each.next_tokens() >= 0] for found, each in zip(logits, examples, strict=True)]
        return torch.cat(scored).log_softmax(-1)

    teacher = log_probabilities(TEACHER)
    for name, path in paths.items():
        divergence = F.kl_div(log_probabilities(path), teacher, reduction="batchmean", log_target=True)
        print(f"{name}: held-out KL from the teacher {divergence:.4f}", flush=True)


def distillation(data: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        section, paths = split(data / SHORT, folder, keep_ties=True), {"before training": SMOL}
        for name, objective in (("sft", "sft"), ("distill", {"kind": "distill", "teacher": TEACHER})):
            job = job_of(objective, data / SHORT, 20) | {"data": section, "export": {"dtype": "fp32"}}
            lines, metrics = run_job(job, Path(folder, name))
            paths[name] = f"{folder}/{name}/run/model"
        planned, measured = raytrain_app.plan(job).peak_memory_bytes, lines[-1]["peak_memory_bytes"]
        print(f"distill reports eval_kl {metrics['eval_kl']:.4f}; {measured >> 20:,} MiB, planned {planned >> 20:,}")
        examples = resolved(job, folder).eval
        divergences(paths, examples.take(range(len(examples))))


def main() -> None:
    options = parser(__doc__)
    options.add_argument("part", choices=["speed", "speed-long", "dpo", "reward", "distill"], nargs="+")
    options.add_argument("--repeats", type=int, default=3)
    options.add_argument("--batches", type=int, nargs="+", help="TRL's batch sizes to try")
    arguments = options.parse_args()
    data = arguments.data
    if "speed" in arguments.part:
        speed(job_of("dpo", data / SHORT, 3), arguments.batches or [2, 4, 8, 16], arguments.repeats)
    if "speed-long" in arguments.part:
        speed(job_of("dpo", data / LONG, 2, batch_size=4), arguments.batches or [1, 2], arguments.repeats)
    accuracy(data, [kind for kind in ("dpo", "reward") if kind in arguments.part])
    if "distill" in arguments.part:
        distillation(data)


if __name__ == "__main__":
    main()
