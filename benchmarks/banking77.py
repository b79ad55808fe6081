"""DistilBERT on Banking77: examples a second beside `Trainer` at its best setting, and the test accuracy."""

import csv
import statistics
import tempfile
import time
from pathlib import Path

import rivals
import transformers as tf
from common import parser, run_job

MODEL, BATCH, WARM_UP = "distilbert/distilbert-base-uncased", 32, 3
# Sorting by length changes which rows share a step, which packing does not, but it is what makes `Trainer` fastest.
SETTINGS = [("random", "sdpa"), ("group_by_length", "sdpa"), ("group_by_length", "eager")]


def job_of(data: Path) -> dict:
    files = {"train": str(data / "banking77/train.csv"), "label": "{category}"}
    train = {"batch_size": BATCH, "epochs": 2, "learning_rate": 1.5e-4, "schedule": "linear", "warmup": 0.1}
    return {"objective": "classify", "model": {"path": MODEL}, "data": files, "train": train | {"precision": "fp32"}}


def trainer_speed(data: Path, order: str, attention: str, steps: int) -> float:
    """Returns examples a second. Sorted steps differ in length, so they are a whole sorted block of random rows."""
    with (data / "banking77/train.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels, tokenizer = sorted({row["category"] for row in rows}), tf.AutoTokenizer.from_pretrained(MODEL)
    encoded = [{"input_ids": tokenizer(row["text"]).input_ids, "label": labels.index(row["category"])} for row in rows]
    model = tf.AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=77, attn_implementation=attention)
    ends = []

    class Clock(tf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        options = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "optim": "adamw_torch_fused"}
        options |= {"per_device_train_batch_size": BATCH, "train_sampling_strategy": order, "max_steps": steps}
        collator = tf.DataCollatorWithPadding(tokenizer)
        arguments = tf.TrainingArguments(folder, use_cpu=True, **options)
        tf.Trainer(model, arguments, collator, encoded, callbacks=[Clock()]).train()
    return BATCH * (steps - WARM_UP) / (ends[-1] - ends[WARM_UP - 1])


def speed_of(lines: list[dict]) -> float:
    return sum(line["target_tokens"] for line in lines[WARM_UP:]) / sum(line["seconds"] for line in lines[WARM_UP:])


def main() -> None:
    options = parser(__doc__)
    options.add_argument("part", choices=["settings", "speed", "accuracy"])
    options.add_argument("--repeats", type=int, default=3)
    arguments = options.parse_args()
    job, steps = job_of(arguments.data), 50 + WARM_UP  # `Trainer` sorts 50 steps' rows at a time
    if arguments.part == "settings":
        for setting in SETTINGS:
            print(setting, f"{rivals.in_a_new_process(trainer_speed, arguments.data, *setting, steps):.1f}", flush=True)
    ratios = []
    for _ in range(arguments.repeats if arguments.part == "speed" else 0):
        with tempfile.TemporaryDirectory() as folder:
            ours = speed_of(run_job(job, Path(folder), f"train.steps={steps}")[0])
        theirs = rivals.in_a_new_process(trainer_speed, arguments.data, *SETTINGS[2], steps)
        ratios.append(ours / theirs)
        print(f"{ours:.1f} against {theirs:.1f} examples/s; median {statistics.median(ratios):.2f}x", flush=True)
    if arguments.part == "accuracy":
        with tempfile.TemporaryDirectory() as folder:
            lines, metrics = run_job(job, Path(folder), f"data.eval={arguments.data / 'banking77/test.csv'}")
        scores = f"accuracy {metrics['eval_accuracy']:.2%}, macro F1 {metrics['eval_macro_f1']:.2%}"
        print(f"{scores}, {speed_of(lines):.1f} examples/s")


if __name__ == "__main__":
    main()
