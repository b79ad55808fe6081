"""What `raytrain audit` finds of faults that were planted in real data, and how it scales.

`labels` flips 5% of Banking77's labels, and `answers` swaps 5% of GSM8K's answers. `edits` plants exact and lightly
edited copies and leaks in both. `scale` times the search for copies and leaks in generated rows.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import SMOL, parser, run_job

SHARE = 0.05
CLASSIFIER = "sentence-transformers/all-MiniLM-L6-v2"
WITHOUT_TEMPLATE = "HuggingFaceTB/SmolLM2-135M"


def written(path: Path, rows) -> str:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def banking(data: Path) -> list[dict]:
    with (data / "banking77/train.csv").open(newline="") as file:
        return [{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)]


def gsm8k(data: Path) -> list[dict]:
    rows = map(json.loads, (data / "gsm8k/train.jsonl").read_bytes().splitlines())
    return [{"prompt": row["question"], "completion": row["answer"]} for row in rows]


def audit_command(subject: Path, *arguments: str) -> list[str]:
    return [sys.executable, "-m", "raytrain_app", "audit", str(subject), *arguments]


def audited(subject: Path, folder: Path, *arguments: str) -> list[dict]:
    output = folder / "audit.jsonl"
    subprocess.run(audit_command(subject, *arguments, f"--output={output}"), check=True)
    return list(map(json.loads, output.read_bytes().splitlines()))


def job_file(folder: Path, model: str, rows: list[dict], held_out: list[dict] | None = None) -> Path:
    data = {"train": written(folder / "train.jsonl", rows)}
    if held_out:
        data["eval"] = written(folder / "eval.jsonl", held_out)
    job = {"objective": "classify" if model == CLASSIFIER else "sft", "model": {"path": model}, "data": data}
    (folder / "job.yaml").write_text(json.dumps(job | {"storage": str(folder)}))
    return folder / "job.yaml"


def print_share(found: list[dict], planted: list[int], column: str = "loss") -> None:
    worst = sorted(range(len(found)), key=lambda at: -found[at][column])[: len(planted)]
    share = len({*worst} & {*planted}) / len(planted)
    print(f"== by {column}: {share:.1%} of the worst {len(planted)} of {len(found):,} were planted")


def labels(args, folder: Path) -> None:
    chance = random.Random(0)
    rows = banking(args.data)
    rows = chance.sample(rows, args.rows or len(rows))
    true = [row["label"] for row in rows]
    planted = chance.sample(range(len(rows)), round(SHARE * len(rows)))
    for at in planted:
        rows[at]["label"] = chance.choice(sorted({*true} - {true[at]}))
    job = json.loads(job_file(folder, CLASSIFIER, rows).read_text())
    run_job(job | {"train": {"batch_size": 32, "epochs": 2, "learning_rate": 2e-4}}, folder, *args.set)
    found = audited(folder / "run", folder, *args.set)
    print_share(found, planted)
    mended = sum(found[at]["likely_label"] == true[at] for at in planted)
    print(f"== likely_label is the true one for {mended / len(planted):.1%}")


def answers(args, folder: Path) -> None:
    rows = gsm8k(args.data)[: args.rows or 400]
    planted = random.Random(0).sample(range(len(rows)), round(SHARE * len(rows)))
    swapped = [rows[at]["completion"] for at in planted]
    for at, completion in zip(planted, [*swapped[1:], swapped[0]], strict=True):
        rows[at]["completion"] = completion
    found = audited(job_file(folder, SMOL, rows), folder, *args.set)
    for column in ("loss", "ifd"):
        print_share(found, planted, column)


def lightly_edited(text: str, chance: random.Random) -> str:
    """Changes the case and the punctuation, makes a typo, or drops or adds a word."""
    words = text.split()
    at = chance.randrange(len(words))
    letter = chance.randrange(len(text))
    edits = (
        f"{text.upper().rstrip('.?')} ...",
        text[:letter] + chance.choice("qxz") + text[letter + 1 :],
        " ".join(words[:at] + words[at + 1 :]),
        " ".join([*words[:at], "please", *words[at:]]),
    )
    return chance.choice(edits)


def edits(args, folder: Path) -> None:
    for name, model, key, clean in (
        ("Banking77", CLASSIFIER, "text", banking(args.data)),
        ("GSM8K", SMOL, "prompt", gsm8k(args.data)),
    ):
        chance = random.Random(0)
        chance.shuffle(clean)
        rows, held_out = clean[500:], clean[:500]
        count = round(SHARE * len(rows))
        sources = chance.sample(rows, 2 * count)
        changed = [row | {key: lightly_edited(row[key], chance)} for row in [*sources[count:], *held_out[100:300]]]
        kinds = {
            ("duplicate_of", "exact"): sources[:count],
            ("in_eval", "exact"): held_out[:100],
            ("duplicate_of", "edited"): changed[:count],
            ("in_eval", "edited"): changed[count:],
        }
        planted = [row for each in kinds.values() for row in each]
        found = audited(job_file(folder, model, rows + planted, held_out), folder, "--no-loss")
        start = len(rows)
        for (column, kind), each in kinds.items():
            hits = sum(bool(row[column]) for row in found[start : start + len(each)])
            start += len(each)
            others = sum(bool(row[column]) for row in found[: len(rows)])
            print(f"== {name}, {column}, {kind}: {hits} of {len(each)}; {others} of the {len(rows):,} own rows too")
        for row in [row for row in found[: len(rows)] if row["duplicate_of"]][:20]:
            print(f"   {row[key]!r:.100} ~ {found[int(row['duplicate_of'].split()[-1]) - 1][key]!r:.100}")


def scale(args, folder: Path) -> None:
    words = sorted({word for row in gsm8k(args.data) for word in row["prompt"].split()})

    def row(number: int) -> dict:
        chance = random.Random(number)
        return {"prompt": " ".join(chance.choices(words, k=14)), "completion": " ".join(chance.choices(words, k=6))}

    for count in [args.rows] if args.rows else [100_000, 1_000_000]:
        # One row in a hundred repeats the one before it, and half of the 1,000 eval rows are training rows.
        rows = (row(at - (at % 100 == 99)) for at in range(count))
        file = job_file(
            folder, WITHOUT_TEMPLATE, rows, [row(at) for at in (*range(0, 1000, 2), *range(count, count + 500))]
        )
        subprocess.run([sys.executable, "-m", "raytrain_app", "data", file], check=True, stdout=subprocess.DEVNULL)
        started = time.monotonic()
        process = subprocess.Popen(audit_command(file, "--no-loss", "--json"), stdout=subprocess.PIPE)
        found = json.loads(process.stdout.read())
        usage = os.wait4(process.pid, 0)[2]
        counts = {name: found[name] for name in ("exact_copies", "near_copies", "exact_leaks", "near_leaks")}
        seconds = f"{time.monotonic() - started:.0f} s ({usage.ru_utime + usage.ru_stime:.0f} s of CPU)"
        print(f"== {count:,} rows: {seconds}, {usage.ru_maxrss >> 10:,} MiB, {counts}", flush=True)


def main() -> None:
    cases = {case.__name__: case for case in (labels, answers, edits, scale)}
    options = parser(__doc__)
    options.add_argument("case", choices=cases)
    options.add_argument("--rows", type=int)
    options.add_argument("--set", nargs="*", default=[], help="overrides for the job")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases[args.case](args, Path(folder))


if __name__ == "__main__":
    main()
