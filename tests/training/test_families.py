"""Other model families: packed and split where that is exact, and through their own forward where not."""

import pytest
import torch

from raytrain_app import JobError
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.loss.root import ModelWithLoss
from tests.support import reference
from tests.support.cuda_branch import OnCudaBranch
from tests.support.jobs import LORA, UNEQUAL, assert_step_is_exact, example_of, job_dict, one_step, spec_of, token_rows
from tests.support.models import HYBRIDS, is_pair, save_model
from tests.support.pairwise import pairwise_cases

PACKED = ["llama-untied", "qwen2", "qwen3", "mistral", "gemma2", "gemma3", "phi3", "phi", "gpt-neox"]
PACKED += ["granite", "cohere", "mixtral", "qwen2-moe", "mamba", "bart", "roberta", "stablelm", "minicpm3"]
RECENT = [*HYBRIDS, "gpt-oss", "llama4", "t5gemma"]


@pytest.mark.cases(fast=5)
@pytest.mark.parametrize(("family", "context", "method"), pairwise_cases(PACKED, [1, 3], [[], [LORA]]))
def test_family_equals_the_reference(job_for, family, context, method):
    job = job_for(family)
    assert spec_of(job).packed
    assert_step_is_exact(context, job, "train.micro_tokens=64", f"parallel.context={context}", *method)


def test_a_window_of_4_in_rows_of_32(job_for):
    assert_step_is_exact(2, job_for("mistral", [(10, 22), (1, 31)]), "parallel.context=2")


@pytest.mark.cases(ci=5)
@pytest.mark.parametrize("family", RECENT)
def test_a_recent_family_equals_the_reference_packed_and_on_four_workers_with_context_2(job_for, family):
    rows = token_rows(UNEQUAL, is_pair(family))
    for row in rows[2:]:  # prefixes of several lengths, some of which end inside a chunk or a convolution
        shared = len(row["input_ids"]) // 3
        row["input_ids"][:shared] = rows[0]["input_ids"][:shared]
    job = job_for(family, rows=rows)
    assert spec_of(job).packed
    assert_step_is_exact(1, job, "train.share_prefixes=false")
    steps = assert_step_is_exact(4, job, "parallel.context=2", "train.micro_tokens=40", "train.recompute=all")
    assert steps[0].shares_prefixes != is_pair(family)


@pytest.mark.cases(fast=1, ci=2)
@pytest.mark.parametrize(
    ("family", "settings"),
    [("falcon-h1", [LORA]), ("qwen3.5", ["parallel.wrap=[Linear]"]), ("nemotron-h", ["parallel.wrap=40"])],
)
def test_a_mixer_runs_when_context_peers_have_unequal_numbers_of_examples_or_none(job_for, family, settings):
    job = job_for(family, [(3, 170), (1, 1), (2, 1), (9, 60)])
    assert_step_is_exact(4, job, "parallel.context=2", "train.micro_tokens=90", *settings)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("family", ["gpt-oss", "llama4", "t5gemma"])
def test_sinks_chunks_and_bidirectional_windows_are_exact_with_the_kernels_of_a_gpu(job_for, family):
    assert_step_is_exact(2, job_for(family), "parallel.context=2", task=OnCudaBranch(one_step))


def test_barts_final_bias_reaches_the_loss(tmp_path):
    model = reference.load(save_model(tmp_path / "model", "bart"))
    model.final_logits_bias.normal_()
    model.save_pretrained(tmp_path / "model")
    assert_step_is_exact(1, job_dict(tmp_path, str(tmp_path / "model"), token_rows(pair=True)))


@pytest.mark.parametrize("family", ["qwen3.5", "llama4", "bart"])
def test_a_packed_model_still_generates_what_plain_transformers_does(tiny, family):
    root, plain = ModelWithLoss(reference.load(tiny(family)), packed=True), reference.load(tiny(family))
    root(
        kind_of(root.model.config).collator(root.model.config, torch.device("cpu"))(
            [example_of([5, 6], [7, 8], is_pair(family))]
        )
    )
    options = {"input_ids": torch.arange(5, 20)[None], "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(root.generate(**options), plain.generate(**options))


def test_a_model_that_cannot_be_packed_is_exact_unpacked_and_says_what_that_costs(job_for):
    job, events = job_for("bloom", [(3, 30), (1, 1), (17, 2)]), []
    assert not spec_of(job, events=events).packed
    (notice,) = [event.text for event in events if "Training unpacked" in getattr(event, "text", "")]
    assert "attention interface" in notice and "each pass takes one example" in notice
    assert_step_is_exact(2, job)
    with pytest.raises(JobError, match=r"parallel.context: .* can't be split exactly .*use 1"):
        spec_of(job, "parallel.context=2")


@pytest.mark.parametrize(
    ("family", "setting", "message"),
    [
        ("bart", "model.config.decoder_layerdrop=0.1", "model.config.decoder_layerdrop: .* set it to 0"),
        ("mamba", "model.lora.targets=[out_proj]", "model.lora.targets: .*out_proj.* list the layers"),
        ("bloom", "parallel.wrap=40", "parallel.wrap: .* use block"),
    ],
)
def test_what_a_family_cannot_do_is_refused_before_workers_start(job_for, family, setting, message):
    with pytest.raises(JobError, match=message):
        spec_of(job_for(family), setting)


_LONGROPE = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"max_position_embeddings": 32, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": {"rope_type": "longrope", **_LONGROPE}}),
    ],
)
def test_rope_that_rescales_is_exact_within_its_length_and_refused_past_it(tmp_path, family, changes):
    model = save_model(tmp_path / "model", family, **changes)
    assert_step_is_exact(2, job_dict(tmp_path, model, token_rows([(12, 20), (20, 11), (3, 3)])), "parallel.context=2")
    job = job_dict(tmp_path, model, token_rows([(12, 21)]))
    for settings in ([], ["data.max_length=64"]):
        with pytest.raises(JobError, match=r"past 32 tokens, \w+ RoPE rescales"):
            spec_of(job, *settings)
