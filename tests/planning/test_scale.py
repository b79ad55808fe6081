"""The plan against the real code, simulated at sizes that no test machine has."""

import numpy as np
import pytest

from raytrain_app import load_job, plan
from raytrain_app.data.examples import Example
from tests.planning.llamas import llama_job
from tests.support.ranks import on_a_new_process
from tests.support.simulation import simulate

SMALL = "model.config={num_hidden_layers: 3}"
slow = pytest.mark.slow


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("size", "length", "train", "parallel", "more"),
    [
        ("8B", 1024, "batch_size: 16, recompute: 2", "workers: 16, shard: 8, context: 2, reshard: false", [SMALL]),
        ("8B", 1024, "batch_size: 8, recompute: none", "workers: 4, reshard: true", [SMALL, "model.lora={}"]),
        (
            "8B",
            2048,
            "batch_size: 4, recompute: all",
            "workers: 4, reshard: true",
            [SMALL, "model.lora={}", "model.quantize=nf4"],
        ),
        ("8B", 1024, "batch_size: 32, recompute: none", "workers: 4, reshard: step", [SMALL, "model.lora={}"]),
        ("8B", 4096, "batch_size: 32, recompute: none", "workers: 16, shard: 8", [SMALL]),
        ("8B", 4096, "batch_size: 16, recompute: none", "workers: 8, reshard: step", [SMALL]),
        pytest.param("8B", 4096, "batch_size: 16, recompute: none", "workers: 8", [], marks=slow),
        pytest.param("70B", 8192, "batch_size: 32, recompute: all", "workers: 64, context: 2", [], marks=slow),
        pytest.param("70B", 4096, "batch_size: 512, recompute: 2", "workers: 512, shard: 64", [], marks=slow),
    ],
)
def test_the_plan_has_the_bytes_that_a_rank_holds_and_sends(tmp_path, size, length, train, parallel, more):
    overrides = [f"train={{{train}, micro_tokens: 4096, precision: bf16}}", f"parallel={{{parallel}, device: cpu}}"]
    job = load_job(llama_job(tmp_path, size), [*overrides, f"data.max_length={length}", *more])
    tokens = np.ones(length, np.int32)
    simulated = on_a_new_process(simulate, job, [Example(tokens, tokens)] * job.train.batch_size)

    planned = plan(job, ["parallel.device=cuda"])
    sent = sum(sum(each.values()) for each in planned.sent_bytes.values())
    print(f"holds {simulated.peak:,} ({planned.peak_memory_bytes:,}), sends {simulated.sent:,.0f} ({sent:,})")
    assert {name: planned.memory_bytes[name] for name in simulated.state} == simulated.state
    assert planned.peak_memory_bytes == pytest.approx(simulated.peak, rel=0.1)
    assert sent == pytest.approx(simulated.sent, rel=0.01)
