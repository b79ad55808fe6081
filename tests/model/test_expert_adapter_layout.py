"""An adapter of fused experts is stored as the manual's vLLM command declares it. vLLM itself is not run."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from tests.support import reference
from tests.support.jobs import job_dict, token_rows, train_on
from tests.support.methods import exported_weights
from tests.support.models import save_model

PAGE = Path(__file__).parents[2] / "docs/experts.md"


def documented_command():
    (command,) = re.findall(r"^vllm serve .*?(?=^```)", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    return shlex.split(command.replace("\\\n", " "))


def test_the_command_declares_the_3d_format_in_both_places():
    words = documented_command()
    assert {"--enable-lora", "--enable-mixed-moe-lora-format"} <= set(words)
    adapter = json.loads(words[words.index("--lora-modules") + 1])
    assert adapter.keys() == {"name", "path", "is_3d_lora_weight"}
    assert adapter["is_3d_lora_weight"] is True


def changes_in_3d_format(adapter, module, rank):
    """Returns B @ A as [experts, out, in]. An expert's rows of A are adjacent, and its columns of B are strided."""
    a, b = (adapter[f"base_model.model.{module}.lora_{part}.weight"] for part in "AB")
    count = len(a) // rank
    return torch.stack([b[:, expert::count] @ a[expert * rank :][:rank] for expert in range(count)])


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("family", ["qwen3-moe", "gpt-oss-8"])
def test_the_adapter_read_in_that_format_gives_the_trained_model(tmp_path, family):
    base, rows = save_model(tmp_path / "base", family), token_rows()
    job = job_dict(tmp_path, base, rows)
    lora = "model.lora={rank: 3, alpha: 5, experts: true, targets: [q_proj]}"
    run = train_on(1, job, lora, "train.steps=2", "train.learning_rate=0.03")
    config = json.loads((run.folder / "adapter/adapter_config.json").read_text())
    adapter = exported_weights(run, "adapter")
    before, after = (reference.load(path).state_dict() for path in (base, run.folder / "model"))

    # vLLM tells the two matrices apart only by `base_layer`, and takes one rank and scale from the config.
    stored_as = {"gate_up_proj": ".base_layer", "down_proj": ""}
    assert len(config["target_parameters"]) >= 4
    for name in config["target_parameters"]:
        experts, _, matrix = name.rpartition(".")
        assert experts.endswith(".experts")
        change = changes_in_3d_format(adapter, experts + stored_as[matrix], config["r"])
        change = change.mT if family == "gpt-oss-8" else change  # its matrices are [in, out]
        learned = after[name] - before[name]
        assert learned.abs().max() > 1e-3
        torch.testing.assert_close(change * config["lora_alpha"] / config["r"], learned, rtol=1e-4, atol=1e-6)
