"""A job's pairs as TRL's DPOTrainer or RewardTrainer takes them. They get raytrain's tokens, in raytrain's order."""

import tempfile
import time
from dataclasses import dataclass

from raytrain_app import Job


@dataclass(frozen=True)
class Setting:
    batch: int
    precompute: bool = True  # the reference's log-probabilities; otherwise a second model is in memory

    def __str__(self) -> str:
        return f"batch {self.batch}, {'precomputed' if self.precompute else 'resident'} reference"


@dataclass(frozen=True)
class Outcome:
    lines: list[dict]  # each step's metrics
    seconds: float  # of the reference's pass and all steps
    peak_memory: int
    evaluation: dict


def train(
    job: Job, kind: str, steps: list[list[dict]], setting: Setting, held_out: list[dict] | None = None
) -> Outcome:
    """`job` is resolved, and `steps` has each one's rows, as `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    import datasets
    import torch
    import transformers as tf
    import trl

    from raytrain_app.planning.devices import peak_memory

    datasets.disable_progress_bars()
    timed = []

    class Trainer(trl.RewardTrainer if kind == "reward" else trl.DPOTrainer):
        def _prepare_dataset(self, dataset: object, *args: object) -> object:
            return dataset

        def _precompute_ref_logps(self, *args: object, **kwargs: object) -> object:
            started = time.perf_counter()
            dataset = super()._precompute_ref_logps(*args, **kwargs)
            timed.append(time.perf_counter() - started)
            return dataset

    class Clock(tf.TrainerCallback):
        def on_step_begin(self, *args: object, **kwargs: object) -> None:
            timed.append(-time.perf_counter())

        def on_step_end(self, *args: object, **kwargs: object) -> None:
            timed[-1] += time.perf_counter()

    tf.set_seed(job.seed)
    options = {"precompute_ref_log_probs": setting.precompute} if kind == "dpo" else {}
    auto = tf.AutoModelForSequenceClassification if kind == "reward" else tf.AutoModelForCausalLM
    model = auto.from_pretrained(job.model.path, dtype=torch.float32, **({"num_labels": 1} if kind == "reward" else {}))
    has_own_reference = kind == "dpo" and not setting.precompute
    models = {"ref_model": auto.from_pretrained(job.model.path, dtype=torch.float32)} if has_own_reference else {}
    with tempfile.TemporaryDirectory() as folder:
        arguments = (trl.RewardConfig if kind == "reward" else trl.DPOConfig)(
            folder,
            max_steps=len(steps),
            per_device_train_batch_size=setting.batch,
            per_device_eval_batch_size=setting.batch,
            gradient_accumulation_steps=len(steps[0]) // setting.batch,
            activation_checkpointing=False,
            train_sampling_strategy="sequential",
            learning_rate=job.train.learning_rate,
            lr_scheduler_type="constant",
            max_length=None,
            use_cpu=True,
            bf16=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **options,
        )
        trainer = Trainer(
            model,
            args=arguments,
            train_dataset=datasets.Dataset.from_list([row for step in steps for row in step]),
            eval_dataset=datasets.Dataset.from_list(held_out) if held_out else None,
            processing_class=tf.AutoTokenizer.from_pretrained(job.model.path),
            callbacks=[Clock()],
            **models,
        )
        trainer.remove_callback(tf.PrinterCallback)
        trainer.train()
        lines = [line for line in trainer.state.log_history if "loss" in line]
        memory = peak_memory(torch.device("cpu"))
        return Outcome(lines, sum(timed), memory, trainer.evaluate() if held_out else {})
