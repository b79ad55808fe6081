"""A lone CPU worker takes no memory that buys no speed."""

import json
import shutil
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from raytrain_app import plan
from raytrain_app.backends.fsdp import starting
from raytrain_app.backends.fsdp.optimizer import FsdpOptimizer
from raytrain_app.planning.advice import WAITS_FOR_SAVES
from raytrain_app.planning.estimates.memory import CPU_PROCESS_BYTES
from tests.support import reference
from tests.support.faults import weights_of
from tests.support.jobs import run_plainly, train_on

SMOL_LM_2 = {"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
SMOL_LM_2 |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
ON_A_CPU = ["parallel={workers: 1, device: cpu}", "train.precision=fp32"]


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("method", "trls_peak", "micro_tokens"), [([], 4274, 512), (["model.lora={}"], 2705, 256)], ids=["full", "lora"]
)
def test_an_epoch_of_gsm8ks_size_is_planned_within_trls_peak(tmp_path, method, trls_peak, micro_tokens):
    (tmp_path / "config.json").write_text(json.dumps(SMOL_LM_2))
    job = {"model": {"path": str(tmp_path)}, "data": {"train": str(tmp_path / "absent.jsonl")}}
    ample, limited = (
        plan(job, [*ON_A_CPU, *method], device=device, rows=7473, tokens=170) for device in ("1TiB", f"{trls_peak}MiB")
    )
    assert ample.settings["train.micro_tokens"] == micro_tokens and ample.memory_bytes["checkpoint_copy"]
    assert limited.fits
    assert (WAITS_FOR_SAVES in limited.notes) == (not method)


@dataclass
class WithRoom:
    room: int

    def __call__(self, spec, host):
        with (
            patch.object(starting, "free_memory", lambda _: self.room / 0.9 - CPU_PROCESS_BYTES),
            patch.object(FsdpOptimizer, "_stage", side_effect=AssertionError("the state was copied")),
        ):
            return run_plainly(spec, host)


def test_without_room_for_a_copy_of_the_state_training_waits_for_each_save(job_for):
    job = job_for("llama")
    settings = [*ON_A_CPU, "train={steps: 3, micro_tokens: 128, recompute: none}", "checkpoint={every: 1, keep: 3}"]
    planned = plan(job, settings, device="1TiB")
    room = planned.peak_memory_bytes - planned.memory_bytes["checkpoint_copy"] // 2
    waiting = train_on(1, job, *settings, task=WithRoom(room))
    assert WAITS_FOR_SAVES in waiting.notices and "may not fit" not in waiting.notices

    for later in sorted((waiting.folder / "checkpoints").iterdir())[1:]:
        shutil.rmtree(later)
    shutil.rmtree(waiting.folder / "model")
    (waiting.folder / "result.json").unlink()
    resumed = train_on(1, job, *settings)
    unbroken = train_on(1, job, *settings, "name=unbroken")
    assert "Resuming after step 1" in resumed.notices and WAITS_FOR_SAVES not in unbroken.notices
    assert reference.distance(weights_of(resumed.folder), weights_of(unbroken.folder)) == 0


def test_resharding_changes_nothing_for_a_worker_that_trains_in_place(job_for):
    settings = [*ON_A_CPU, "train={steps: 3, micro_tokens: 64}"]
    plans = [plan(job_for("llama"), [*settings, f"parallel.reshard={each}"], device="1TiB") for each in (True, "step")]
    assert plans[0].peak_memory_bytes == plans[1].peak_memory_bytes
