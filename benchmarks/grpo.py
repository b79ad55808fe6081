"""GRPO against TRL's `GRPOTrainer`, with all weights of SmolLM2-135M-Instruct. Run it from the repository's root.

`sums` teaches sums of two digits, and scores the export on held-out ones with plain `generate`. `speed` times whole
steps of 2 x 8 replies of 48 tokens to GSM8K questions, and `shared` does so after a system prompt of three worked
examples. `agent` times steps of 8 episodes of 6 turns. `waiting` only samples 32 such episodes, with a tool that
sleeps a second and with one that does not, and counts the tokens that training on them would compute.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import SMOL, parser, run_job
from rivals import in_a_new_process
from trl_grpo import greedy_reward, train_with_trl

sys.path.insert(0, str(Path.cwd()))
FUNCTIONS = "benchmarks.online_rewards"
WORDS = ["apples", "boats", "clocks", "doors", "engines", "forests", "gardens", "horses", "islands", "jackets"]


def written(path: Path, rows: list[dict]) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def grpo_job(train: str, reward: str, prompts: int, steps: int, rate: float, limit: int) -> dict:
    return {
        "objective": {"kind": "grpo", "rewards": [f"{FUNCTIONS}:{reward}"], "group_size": 8},
        "model": {"path": SMOL},
        "data": {"train": train},
        "train": {"batch_size": prompts, "steps": steps, "learning_rate": rate, "schedule": "constant", "warmup": 0},
        "sampling": {"max_new_tokens": limit},
        "parallel": {"workers": 1},
    }


def reward_of_export(path: Path, rows: list[dict]) -> float:
    from online_rewards import right_sum
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(path, dtype="float32")
    prompts = [{"prompt": row["text"], "answer": row["answer"]} for row in rows]
    return greedy_reward(model, AutoTokenizer.from_pretrained(path), prompts, right_sum, 4)


def sums(args, folder: Path) -> None:
    rows = [{"text": f"Q: What is {a} + {b}?\nA:", "answer": str(a + b)} for a in range(10) for b in range(10)]
    random.Random(0).shuffle(rows)
    job = grpo_job(written(folder / "train.jsonl", rows[20:]), "right_sum", 8, args.steps or 50, 1e-5, 4)
    job["data"]["eval"] = written(folder / "eval.jsonl", rows[:20])
    for seed in args.seeds:
        if not args.only_trl:
            lines, result = run_job(job | {"seed": seed}, folder / str(seed), *args.set)
            exported = in_a_new_process(reward_of_export, folder / str(seed) / "run/model", rows[:20])
            print(
                f"seed {seed}, raytrain: {result['initial_eval_reward']:.0%} before, {exported:.0%} from the export,",
                end=" ",
            )
            print(f"{result['seconds']:.0f} s; rewards {[round(line['reward'], 2) for line in lines]}", flush=True)
        for micro_batch in args.trl:
            run = in_a_new_process(train_with_trl, job | {"seed": seed}, micro_batch)
            rewards = [round(line["reward"], 2) for line in run.lines]
            print(f"seed {seed}, TRL: {run.eval_reward:.0%}, {sum(run.seconds):.0f} s; rewards {rewards}", flush=True)


def gsm8k_job(args, folder: Path) -> dict:
    rows = list(map(json.loads, (args.data / "gsm8k/train.jsonl").read_text().splitlines()))
    examples = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in rows[:3])
    system = [{"role": "system", "content": f"Solve each problem as these are solved.\n\n{examples}"}]
    before = system if args.case == "shared" else []
    prompts = [{"prompt": [*before, {"role": "user", "content": row["question"]}]} for row in rows[3:67]]
    job = grpo_job(written(folder / "train.jsonl", prompts), "varied", 2, args.steps or 4, 1e-6, 48)
    job["data"]["shuffle"] = False
    return job


def searching_model(folder: Path) -> str:
    """Returns a model that a short SFT run has taught to search again and again."""
    from online_rewards import read_note, search
    from transformers.utils import get_json_schema

    generator = random.Random(0)
    chats = []
    for _ in range(32):
        messages = [{"role": "user", "content": f"What do the notes say about {generator.choice(WORDS)}?"}]
        for word in generator.sample(WORDS, 3):
            call = {"type": "function", "function": {"name": "search", "arguments": {"query": word}}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "name": "search", "content": search(word)})
        chats.append({"messages": messages[:-1], "tools": [get_json_schema(search), get_json_schema(read_note)]})
    job = {
        "model": {"path": SMOL, "lora": {"rank": 16, "alpha": 32}},
        "data": {"train": written(folder / "chats.jsonl", chats), "chat_template": "chatml"},
        "train": {"batch_size": 2, "learning_rate": 1e-3},
        "parallel": {"workers": 1},
    }
    run_job(job, folder / "sft")
    return str(folder / "sft/run/model")


def agent_job(args, folder: Path) -> dict:
    is_waiting = args.case == "waiting"
    prompts = [{"prompt": [{"role": "user", "content": f"What do the notes say about {word}?"}]} for word in WORDS]
    job = grpo_job(
        written(folder / "train.jsonl", prompts), "varied", 4 if is_waiting else 1, args.steps or 2, 1e-6, 48
    )
    job["objective"] |= {"tools": [f"{FUNCTIONS}:search", f"{FUNCTIONS}:read_note"], "max_turns": 6}
    job["model"]["path"] = args.model or searching_model(folder)
    job["data"]["shuffle"] = False
    return job


def first_batch(spec, host) -> str:
    from raytrain_app.backends.tasks import start_worker
    from raytrain_app.training.batches import batch_source_for

    worker = start_worker(spec, host)
    with worker.resources:
        batch = batch_source_for(worker).take(1, lambda: None)
    tree: dict[tuple[int, int], int] = {}  # each distinct token's number, by its parent's number and its id
    for example in batch.trained:
        node = -1
        for token in example.needed_tokens.tolist():
            node = tree.setdefault((node, token), len(tree))
    computed = sum(each.inputs["input_ids"].numel() for each in batch.micro_batches)
    metrics = batch.metrics
    return (
        f"{metrics['sampling_seconds']:.1f} s for {metrics['tools/call_frequency']:.2f} calls an episode; "
        f"{computed:,} tokens computed, {len(tree):,} distinct, {sum(each.tokens for each in batch.trained):,} in all"
    )


def waiting(job: dict, args, folder: Path) -> None:
    from raytrain_app import load_job
    from raytrain_app.launch.commands.context import command_context
    from raytrain_app.prepare.run import prepare_run
    from raytrain_app.run.folder import RunFolder

    for tool in ["slow_search", "search"] * args.repeats:
        job["objective"]["tools"][0] = f"{FUNCTIONS}:{tool}"
        loaded = load_job(job | {"storage": str(folder)}, args.set)
        run = RunFolder.of(loaded)
        with command_context("train", loaded, run.path.parent, trains=False) as context:
            spec = prepare_run(loaded, run, context.show)
            print(f"== {tool}: {context.launcher.run(first_batch, spec, context.show)}", flush=True)


def compare(job: dict, args, folder: Path) -> None:
    """Runs the sides in turn. Each run's first step is a warm-up."""
    seconds: dict[str, list[float]] = {}
    for repeat in range(args.repeats):
        lines, _ = run_job(job, folder / str(repeat), *args.set)
        timed = lines[1:] or lines
        seconds.setdefault("raytrain", []).extend(line["seconds"] for line in timed)
        total = sum(line["seconds"] for line in timed)
        shares = {
            name: f"{sum(line[f'{name}_seconds'] for line in timed) / total:.1%}" for name in ("sampling", "rewards")
        }
        shown = {
            name: lines[-1].get(name)
            for name in ("sampling_seconds", "completions/mean_length", "tools/call_frequency")
        }
        print(
            f"raytrain: {rounded(lines)} s, {lines[-1]['peak_memory_bytes'] >> 20:,} MiB, {shares}, {shown}", flush=True
        )
        for micro_batch in args.trl:
            run = in_a_new_process(train_with_trl, job, micro_batch)
            seconds.setdefault(f"TRL, {micro_batch} replies a pass", []).extend(run.seconds[1:])
            shown = {name: run.lines[-1].get(name) for name in ("completions/mean_length", "tools/call_frequency")}
            steps = [round(each, 1) for each in run.seconds]
            print(f"TRL, {micro_batch} replies a pass: {steps} s, {run.peak_memory >> 20:,} MiB, {shown}", flush=True)
    ours = statistics.median(seconds["raytrain"])
    for side, each in seconds.items():
        median = statistics.median(each)
        print(f"== {side}: median {median:.1f} s; raytrain is {median / ours:.2f} times as fast")
    command = [sys.executable, "-m", "raytrain_app", "plan", folder / "0/job.yaml", *args.set, "--json"]
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(f"== planned: {plan['peak_memory_bytes'] >> 20:,} MiB")


def rounded(lines: list[dict]) -> list[float]:
    return [round(line["seconds"], 1) for line in lines]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("case", choices=["sums", "speed", "shared", "agent", "waiting"])
    options.add_argument("--trl", type=int, nargs="*", default=[2, 4, 8], help="its replies in one pass")
    options.add_argument("--only-trl", action="store_true", help="for sums")
    options.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for sums")
    options.add_argument("--model", help="for agent and waiting, in place of training one that searches")
    options.add_argument("--steps", type=int)
    options.add_argument("--repeats", type=int, default=2)
    options.add_argument("--set", nargs="*", default=[], help="overrides for raytrain's job")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if args.case == "sums":
            sums(args, folder)
        elif args.case == "waiting":
            waiting(agent_job(args, folder), args, folder)
        else:
            job_of = gsm8k_job if args.case in ("speed", "shared") else agent_job
            compare(job_of(args, folder), args, folder)


if __name__ == "__main__":
    main()
