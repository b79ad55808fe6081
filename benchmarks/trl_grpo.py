"""A GRPO job's steps as TRL's `GRPOTrainer` takes them, in fp32 on a CPU and in bf16 on a GPU."""

import json
import resource
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from pkgutil import resolve_name


@dataclass(frozen=True)
class TrlRun:
    seconds: list[float]  # of each step
    lines: list[dict]
    peak_memory: int
    eval_reward: float | None


def train_with_trl(job: dict, micro_batch: int) -> TrlRun:
    """Call it in a new process. `micro_batch` counts replies."""
    import torch
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            moments.append(time.perf_counter())

        on_step_end = on_train_begin

    def rows_in(path: str) -> list[dict]:
        rows = map(json.loads, Path(path).read_text().splitlines())
        return [{"prompt" if name == "text" else name: value for name, value in row.items()} for row in rows]

    objective, train = job["objective"], job["train"]
    moments: list[float] = []
    on_gpu = torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(job["model"]["path"])
    model = AutoModelForCausalLM.from_pretrained(job["model"]["path"], dtype=torch.float32)
    (reward,) = map(resolve_name, objective["rewards"])
    turns = objective.get("max_turns", 1)
    limit = job["sampling"]["max_new_tokens"]
    with tempfile.TemporaryDirectory() as folder:
        settings = GRPOConfig(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=train["batch_size"] * objective["group_size"] // micro_batch,
            num_generations=objective["group_size"],
            max_completion_length=limit if turns == 1 else 2 * turns * limit,  # its limit includes the tools' results
            max_tool_calling_iterations=turns - 1 or None,
            max_steps=train["steps"],
            learning_rate=train["learning_rate"],
            lr_scheduler_type="constant",
            shuffle_dataset=job["data"].get("shuffle", True),
            seed=job.get("seed", 0),
            use_cpu=not on_gpu,
            bf16=on_gpu,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        rows = Dataset.from_list(rows_in(job["data"]["train"]))
        tools = list(map(resolve_name, objective.get("tools", ()))) or None
        trainer = GRPOTrainer(
            model, reward, settings, rows, processing_class=tokenizer, callbacks=[Clock()], tools=tools
        )
        trainer.remove_callback(resolve_name("transformers:PrinterCallback"))
        trainer.train()
    peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    eval_reward = None
    if "eval" in job["data"]:
        eval_reward = greedy_reward(model, tokenizer, rows_in(job["data"]["eval"]), reward, limit)
    return TrlRun([end - start for start, end in pairwise(moments)], trainer.state.log_history[:-1], peak, eval_reward)


def greedy_reward(model, tokenizer, rows: list[dict], reward, limit: int) -> float:
    """The mean reward of plain `generate` on rows whose prompts are texts."""
    total = 0.0
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt").to(model.device)
        ids = model.eval().generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs.input_ids.shape[1] :]
        text = tokenizer.decode(ids, skip_special_tokens=True)
        total += reward(completions=[text], completion_ids=[ids.tolist()], answer=[row["answer"]])[0]
    return total / len(rows)
