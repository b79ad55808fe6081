"""`raytrain predict` on GSM8K's questions: its speed against a plain loop, and its memory at ten times the rows.

`startup` times whole commands on a few rows against `plain_inference.py`, from the start of Python to its exit.

Both sides use one thread, because on a shared host two threads generate more slowly than one.
"""

import json
import math
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from common import SMOL, parser, run_job
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def write_rows(file: Path, rows: list[dict], count: int) -> Path:
    """Numbers the questions, so that they are all distinct."""
    with file.open("w") as lines:
        for number in range(count):
            row = rows[number % len(rows)]
            print(json.dumps(row | {"question": f"{number}. {row['question']}"}), file=lines)
    return file


def trained(model: str, rows: list[dict], folder: Path) -> Path:
    data = {"train": str(write_rows(folder / "train.jsonl", rows, 2)), "prompt": "{question}", "completion": "{answer}"}
    job = {"model": {"path": model}, "data": data, "train": {"steps": 1}, "export": {"dtype": "fp32"}}
    run_job(job, folder, "parallel={workers: 1, threads: 1}")
    return folder / "run"


def predict(run: Path, rows: Path, *overrides: str) -> tuple[float, int, list[str]]:
    """Returns the whole command's seconds, the peak memory (PSS) of all its processes, and the predictions."""
    output, peak, start = rows.with_name("predicted.jsonl"), 0, time.monotonic()
    command = [sys.executable, "-m", "raytrain_app", "predict", run, rows, "--output", output, *overrides]
    process = psutil.Popen([*command, "parallel.threads=1"], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = [each.memory_full_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, sum(each.pss for each in memory))
        time.sleep(0.5)
    seconds = time.monotonic() - start
    return seconds, peak, [json.loads(line)["prediction"] for line in output.read_bytes().splitlines()]


@torch.no_grad()
def plain_loop(run: Path, questions: list[str], new_tokens: int) -> tuple[float, list[str]]:
    """Returns the seconds of `generate` on one row at a time, without loading the model, and the replies."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "model"), AutoTokenizer.from_pretrained(run / "model")
    replies, start = [], time.monotonic()
    for question in questions:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=new_tokens, do_sample=False)
        replies.append(tokenizer.decode(output[0, prompt.input_ids.shape[1] :], skip_special_tokens=True).strip())
    return time.monotonic() - start, replies


def speed(rows: list[dict], folder: Path, repeats: int, new_tokens: int) -> None:
    run, file, ratios = trained(SMOL, rows, folder), write_rows(folder / "rows.jsonl", rows, 128), []
    questions = [json.loads(line)["question"] for line in file.read_text().splitlines()[:16]]
    for _ in range(repeats):
        loop_seconds, replies = plain_loop(run, questions, new_tokens)
        seconds, _, predictions = predict(run, file, f"eval.max_new_tokens={new_tokens}")
        assert predictions[: len(replies)] == replies
        ours, theirs = len(predictions) / seconds, len(replies) / loop_seconds
        ratios.append(ours / theirs)
        print(f"predict {ours:.2f} rows/s, plain loop {theirs:.2f} rows/s: {ratios[-1]:.2f}x", flush=True)
    print(f"median {statistics.median(ratios):.2f}x")


def timed(*command: object) -> tuple[float, float, dict]:
    """Returns a Python command's seconds, the CPU seconds of all its processes, and the JSON that it prints."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled, and a checkout must be too
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    done = subprocess.run([sys.executable, *map(str, command)], env=environment, capture_output=True, text=True)
    seconds, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert done.returncode == 0, done.stderr
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, json.loads(done.stdout)


def startup(rows: list[dict], folder: Path, repeats: int, new_tokens: int, of_a_run: bool) -> None:
    """Every command gets rows that it has not seen, so that none finds its tokens in the cache."""
    model = trained(SMOL, rows, folder) if of_a_run else SMOL
    plain = [Path(__file__).with_name("plain_inference.py"), f"{model}/model" if of_a_run else model]
    settings = ["data.prompt={question}", "data.completion={answer}", "train.precision=fp32", "parallel.threads=1"]
    settings += [] if of_a_run else [f"storage={folder}"]
    limit = f"eval.max_new_tokens={new_tokens}"
    file, output = folder / "rows.jsonl", folder / "predicted.jsonl"
    evaluate, generate = ["evaluate", model, f"data.eval={file}"], f"--new-tokens={new_tokens}"
    cases = {
        "predict, 8 rows": (8, ["predict", model, file, "--output", output, limit], [generate]),
        "evaluate, 4 rows": (4, [*evaluate, "eval.metrics=[exact_match]", limit], ["--loss", generate]),
        "evaluate, 4 rows, only the loss": (4, evaluate, ["--loss"]),
    }
    timed("-m", "raytrain_app", "evaluate", model, f"data.eval={write_rows(file, rows, 1)}", *settings)  # a warm-up
    first_row = 1
    for name, (count, command, flags) in cases.items():
        ours, theirs = [], []
        for _ in range(repeats):
            write_rows(file, rows[first_row:], count)
            first_row += count
            *times, expected = timed(*plain, file, *flags)
            theirs.append(times)
            *times, printed = timed("-m", "raytrain_app", *command, *settings)
            ours.append(times)
            if "loss" in expected:
                assert math.isclose(printed["eval_loss"], expected["loss"], rel_tol=1e-4), (printed, expected)
            else:
                predictions = [json.loads(line)["prediction"] for line in output.read_text().splitlines()]
                assert predictions == expected["replies"]
        for at, clock in enumerate(("elapsed", "CPU")):
            own, other = (statistics.median(times[at] for times in side) for side in (ours, theirs))
            print(f"{name}, {clock}: {own:.1f} s against {other:.1f} s, {own / other:.2f}x", flush=True)


def memory(rows: list[dict], folder: Path) -> None:
    """Uses a tiny model, so that any growth with the rows is visible."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = AutoConfig.from_pretrained(SMOL, num_hidden_layers=1, head_dim=16, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "tiny")
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder / "tiny")
    run = trained(str(folder / "tiny"), rows, folder)
    for count in (3_000, 30_000):
        file = write_rows(folder / "rows.jsonl", rows, count)
        seconds, peak, _ = predict(run, file, "eval={max_new_tokens: 1, batch_size: 64}")
        print(f"{count:,} rows: {seconds:.0f} s, {peak / 1e6:,.0f} MB", flush=True)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("part", choices=["speed", "memory", "startup"])
    options.add_argument("--run", action="store_true", help="for startup: use a run's export, and not the hub model")
    options.add_argument("--repeats", type=int, default=3)
    options.add_argument("--new-tokens", type=int, default=128, help="the most in a reply; the default is the job's")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    gsm8k = [json.loads(line) for line in (arguments.data / "gsm8k/train.jsonl").read_text().splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "speed":
            speed(gsm8k, Path(scratch), arguments.repeats, arguments.new_tokens)
        elif arguments.part == "startup":
            startup(gsm8k, Path(scratch), arguments.repeats, arguments.new_tokens, arguments.run)
        else:
            memory(gsm8k, Path(scratch))
