"""A job's steps as TRL's SFTTrainer takes them, or for an encoder-decoder `transformers`' Seq2SeqTrainer.

They get raytrain's examples, already tokenised, so the losses can be compared and neither is timed on tokenising.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

from common import Timed

from raytrain_app import Job

_WORTH_GOING_ON = 0.95  # of the best speed so far
_ENOUGH_TOKENS = 1500  # in a step, for the optimizer's share of it to be small


@dataclass(frozen=True)
class Setting:
    batch: int
    padding_free: bool = False
    recompute: bool = False

    def __str__(self) -> str:
        return f"batch {self.batch}" + ", padding-free" * self.padding_free + ", recomputing" * self.recompute


def in_a_new_process(function: Callable, *args: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def sweep(job: Job, rows: list[dict], is_pair: bool) -> Setting:
    """Each kind of batch is doubled until it falls behind. Steps are short, and the first is not timed."""
    import torch

    def speed(setting: Setting) -> float:
        size = max(setting.batch, enough)
        try:
            run = train(job, [rows[:size]] * (2 + is_pair), setting)
        except torch.OutOfMemoryError:
            return 0 if setting.recompute else speed(Setting(setting.batch, setting.padding_free, True))
        speeds[setting] = run.speed
        print(f"   sweep: {setting}: {run.speed:.1f} tokens/s", flush=True)
        return run.speed

    speeds: dict[Setting, float] = {}
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 64) if job.train.batch_size % size == 0]
    enough = next((n for n in sizes if sum(len(row["input_ids"]) for row in rows[:n]) >= _ENOUGH_TOKENS), sizes[-1])
    kinds = [[Setting(size) for size in sizes], [Setting(size, True) for size in sizes[1:]]]
    for settings in [kinds[0][::-1]] if is_pair else kinds:  # short rows do best in large batches
        best = 0.0
        for setting in settings:
            if (found := speed(setting)) < _WORTH_GOING_ON * best:
                break
            best = max(best, found)
    return max(speeds, key=speeds.__getitem__)


def train(job: Job, steps: list[list[dict]], setting: Setting) -> Timed:
    """`job` is resolved, and `steps` has each one's rows."""
    import torch
    import transformers as tf
    from datasets import Dataset, disable_progress_bars
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    from raytrain_app.planning.devices import peak_memory

    disable_progress_bars()
    device, times = torch.device(job.parallel.device), []

    class Clock(tf.TrainerCallback):
        def on_step_end(self, *args: object, **kwargs: object) -> None:
            torch.zeros((), device=device).item()  # waits for a GPU
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    config = tf.AutoConfig.from_pretrained(job.model.path, **job.model.config)
    is_pair, rows = config.is_encoder_decoder, Dataset.from_list([row for step in steps for row in step])
    kind = tf.AutoModelForSeq2SeqLM if is_pair else tf.AutoModelForCausalLM
    model = kind.from_pretrained(job.model.path, config=config, dtype=torch.float32)
    tokenizer = tf.AutoTokenizer.from_pretrained(job.model.path)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "max_steps": len(steps),
            "per_device_train_batch_size": setting.batch,
            "gradient_accumulation_steps": len(steps[0]) // setting.batch,
            "activation_checkpointing": setting.recompute,
            "train_sampling_strategy": "sequential",
            "learning_rate": job.train.learning_rate,
            "lr_scheduler_type": "constant",
            "use_cpu": device.type == "cpu",
            "bf16": job.train.precision == "bf16",
            "fp16": job.train.precision == "fp16",
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        given = {"train_dataset": rows, "processing_class": tokenizer, "callbacks": [Clock()]}
        if is_pair:
            arguments = tf.Seq2SeqTrainingArguments(folder, **options)
            trainer = tf.Seq2SeqTrainer(model, arguments, tf.DataCollatorForSeq2Seq(tokenizer, model), **given)
        else:
            lora = job.model.lora
            adapter = lora and LoraConfig("CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.targets)
            arguments = SFTConfig(folder, padding_free=setting.padding_free, max_length=None, **options)
            trainer = SFTTrainer(model, arguments, peft_config=adapter, **given)
        trainer.remove_callback(tf.PrinterCallback)
        trainer.train()
    return Timed(
        tokens=[sum(len(row["input_ids"]) + len(row["labels"]) * is_pair for row in step) for step in steps],
        seconds=[end - start for start, end in pairwise(times)],
        losses=[line["loss"] for line in trainer.state.log_history if "loss" in line],
        peak_memory=peak_memory(device),
    )
