"""`raytrain predict` on GSM8K's questions: its speed against a plain loop, and its memory at ten times the rows.

Both sides use one thread, because on a shared host two threads generate more slowly than one.
"""

import json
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
    options.add_argument("part", choices=["speed", "memory"])
    options.add_argument("--repeats", type=int, default=3)
    options.add_argument("--new-tokens", type=int, default=128, help="the most in a reply; the default is the job's")
    arguments = options.parse_args()
    torch.set_num_threads(1)
    gsm8k = [json.loads(line) for line in (arguments.data / "gsm8k/train.jsonl").read_text().splitlines()]
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "speed":
            speed(gsm8k, Path(scratch), arguments.repeats, arguments.new_tokens)
        else:
            memory(gsm8k, Path(scratch))
