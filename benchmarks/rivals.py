"""A job's steps as TRL's SFTTrainer takes them, or for an encoder-decoder `transformers`' Seq2SeqTrainer.

They get raytrain's examples, already tokenised, so the losses can be compared and neither is timed on tokenising.
"""

import gc
import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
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
    liger: bool = False

    def __str__(self) -> str:
        options = {"padding-free": self.padding_free, "recomputing": self.recompute, "Liger": self.liger}
        return ", ".join([f"batch {self.batch}", *(name for name, is_on in options.items() if is_on)])


def in_a_new_process(function: Callable, *args: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def sweep(job: Job, rows: list[dict], is_pair: bool, liger: bool = False, deadline: float = math.inf) -> Setting:
    """Each kind of batch is doubled until it falls behind, or has had its share of the time until `deadline`.

    The first step is not timed. A setting that does not run here counts as the slowest.
    """
    import torch

    def speed(setting: Setting) -> float:
        size = max(setting.batch, enough)
        gc.collect()
        torch.cuda.empty_cache()
        try:
            speeds[setting] = train(job, [rows[:size]] * (2 + is_pair), setting).speed
        except Exception as error:
            print(f"   sweep: {setting}: {error!r:.200}", flush=True)
            may_fit = isinstance(error, torch.OutOfMemoryError) and not setting.recompute
        else:
            print(f"   sweep: {setting}: {speeds[setting]:.1f} tokens/s", flush=True)
            return speeds[setting]
        return speed(replace(setting, recompute=True)) if may_fit else 0

    speeds: dict[Setting, float] = {}
    on_cuda = job.parallel.device == "cuda"
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 64, 128)[3 * on_cuda :] if job.train.batch_size % size == 0]
    long_enough = (n for n in sizes if sum(len(row["input_ids"]) for row in rows[:n]) >= _ENOUGH_TOKENS)
    enough = sizes[-1] if on_cuda else next(long_enough, sizes[-1])  # a GPU's steps are short anyway
    padded = [Setting(size, liger=liger) for size in sizes]
    padding_free = [Setting(size, padding_free=True, liger=liger) for size in sizes if size > 1]
    kinds = [padded[::-1]] if is_pair else [padded, padding_free]  # short rows do best in large batches
    for done, settings in enumerate(kinds):
        best, until = 0.0, time.time() + (deadline - time.time()) / (len(kinds) - done)
        for setting in settings:
            if (found := speed(setting)) < _WORTH_GOING_ON * best or time.time() > until:
                break
            best = max(best, found)
    if liger and not speeds:
        return sweep(job, rows, is_pair, deadline=deadline)
    if not speeds:
        raise RuntimeError("the baseline trainer ran at no setting; the sweep's lines say why")
    return max(speeds, key=speeds.__getitem__)


def train(job: Job, steps: list[list[dict]], setting: Setting, held_out: Sequence[dict] = ()) -> Timed:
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
    # As in raytrain, trained weights are kept in fp32, and frozen ones in the precision of computing.
    dtype = torch.bfloat16 if job.model.lora and job.train.precision == "bf16" else torch.float32
    attention = "flash_attention_2" if not is_pair and device.type == "cuda" and find_spec("flash_attn") else None
    options = {
        "dtype": dtype,
        "attn_implementation": attention,
        "device_map": "cuda" if device.type == "cuda" else None,
    }
    if job.model.quantize:
        format_ = {"bnb_4bit_quant_type": job.model.quantize, "bnb_4bit_compute_dtype": dtype}
        options["quantization_config"] = tf.BitsAndBytesConfig(load_in_4bit=True, **format_)
        options["device_map"] = device.type
    model = kind.from_pretrained(job.model.path, config=config, **options)
    has_new_name = "activation_checkpointing" in tf.TrainingArguments.__dataclass_fields__  # from transformers 5.23
    tokenizer = tf.AutoTokenizer.from_pretrained(job.model.path)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "max_steps": len(steps),
            "per_device_train_batch_size": setting.batch,
            "gradient_accumulation_steps": len(steps[0]) // setting.batch,
            "activation_checkpointing" if has_new_name else "gradient_checkpointing": setting.recompute,
            "use_liger_kernel": setting.liger,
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
        eval_loss=mean_loss(trainer.model, held_out) if held_out else None,
    )


def mean_loss(model: object, rows: Sequence[dict]) -> float:
    """A decoder's loss over all the rows' targets, one row at a time."""
    import torch

    targets = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    with torch.no_grad():
        tensors = ({key: torch.tensor([row[key]], device=model.device) for key in row} for row in rows)
        losses = [model.eval()(**each).loss.item() for each in tensors]
    return sum(loss * count for loss, count in zip(losses, targets, strict=True)) / sum(targets)
