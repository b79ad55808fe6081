"""Chats under real templates, from the rows to the exported model in plain `transformers`."""

import json
import math
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoTokenizer

from raytrain_app.backends.tasks import start_worker
from raytrain_app.training.batches import StoredRows
from raytrain_app.training.loop import accumulate_gradients
from tests.support import reference, templates
from tests.support.jobs import job_dict, spec_of, step_on, token_rows, train_on, write_rows
from tests.support.ranks import on_ranks
from tests.support.templates import TOOLS, assistant, result, user

THOUGHTFUL = [user("Peru?"), assistant("Lima", "Andes"), user("Chad?"), assistant("Ndjamena", "Sahel")]
CALLING = [user("Deep?"), assistant("", "Ask it", ["Galway"]), result("31"), assistant("Very", "Read it")]


def job_under(name, folder, rows, **changes):
    return job_dict(folder, templates.save_model_for(folder / "base", name, **changes), rows)


def stops_in(folder):
    return json.loads(Path(folder, "generation_config.json").read_text())["eos_token_id"]


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize(
    ("name", "arguments", "reply", "call"),
    [
        (
            "gptoss",
            {},
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>",
            "<|channel|>analysis<|message|>Ask it<|end|><|start|>assistant to=functions.depth<|channel|>commentary "
            'json<|message|>{"bay": "Galway"}<|call|>',
        ),
        (
            "qwen3_6",
            {},
            "{}\n</think>\n\n{}<|im_end|>",
            "Ask it\n</think>\n\n<tool_call>\n<function=depth>\n<parameter=bay>\nGalway\n</parameter>\n</function>\n"
            "</tool_call><|im_end|>",
        ),
        (
            "gemma4_v10",
            {"enable_thinking": True},
            "<|channel>thought\n{}\n<channel|>{}<turn|>",
            "<|channel>thought\nAsk it\n<channel|>"
            '<|tool_call>call:depth{bay:<|"|>Galway<|"|>}<tool_call|><|tool_response>',
        ),
    ],
    ids=["gptoss", "qwen3_6", "gemma4_v10"],
)
def test_a_fitted_model_repeats_each_turn_under_plain_generate_and_stops(tmp_path, name, arguments, reply, call):
    rows = [{"messages": THOUGHTFUL}, {"messages": CALLING, "tools": TOOLS}]
    job = job_under(name, tmp_path, rows, hidden_size=96, intermediate_size=128, initializer_range=0.05)
    job["data"] |= {"chat_template_args": arguments, "eval": job["data"]["train"]}
    job["eval"] = {"metrics": ["exact_match"], "max_new_tokens": 40}
    run = train_on(1, job, "train={steps: 130, learning_rate: 6e-3, warmup: 10, precision: fp32}")
    assert run.metrics["eval_exact_match"] == 100 and stops_in(run.folder / "model") in (
        stops_in(tmp_path / "base"),
        *stops_in(tmp_path / "base"),
    )

    model, tokenizer = reference.load(run.folder / "model"), AutoTokenizer.from_pretrained(run.folder / "model")
    for row in rows:
        for turn in (1, 3):
            messages, message = row["messages"], row["messages"][turn]
            prompt = tokenizer.apply_chat_template(
                messages[:turn], row.get("tools"), add_generation_prompt=True, return_tensors="pt"
            )
            output = model.generate(**prompt, max_new_tokens=200, do_sample=False)[0, prompt.input_ids.shape[1] :]
            expected = (
                call if "tool_calls" in message else reply.format(message["reasoning_content"], message["content"])
            )
            is_opened = tokenizer.decode(prompt.input_ids[0]).endswith("thought\n")  # as Gemma does after a result
            assert "<|channel>thought\n" * is_opened + tokenizer.decode(output) == expected


@pytest.mark.parametrize(
    ("name", "listed", "typed", "added"),
    [
        ("gptoss", ["<|return|>"], "", ["<|call|>"]),
        ("gemma4_v10", ["</s>"], "", ["<turn|>", "<|tool_response>"]),
        ("qwen3", ["</s>"], "<|im_end|>", []),
    ],
)
def test_a_stop_token_is_added_only_if_it_ends_replies_and_is_inside_none(tmp_path, name, listed, typed, added):
    rows = [{"messages": THOUGHTFUL}, {"messages": [*CALLING[:3], assistant(f"a{typed}b")], "tools": TOOLS}]
    job, events = job_under(name, tmp_path, rows), []
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text(
        json.dumps({"eos_token_id": tokenizer.convert_tokens_to_ids(listed)})
    )
    spec = spec_of(job, "data.special_tokens=keep", events=events)
    assert sorted(tokenizer.convert_ids_to_tokens(spec.source.stop_ids(spec.stop_ids))) == sorted(listed + added)
    assert any("also occurs inside a reply" in getattr(event, "text", "") for event in events) == bool(typed)


def long_chat(turns, seed):
    return [
        message
        for turn in range(turns)
        for message in (
            user(f"{seed}: what is the colour of the sky at {turn}?" * (1 + turn % 3)),
            assistant(f"red, or green, or {turn}" * (1 + turn % 2), f"the user asks about {turn} at night" * 2),
        )
    ]


def served_rows(tokenizer, messages):
    """Each reply after its own prompt, from `apply_chat_template` alone."""
    rows = []
    for turn in range(1, len(messages), 2):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True, return_dict=False)
        tokens = tokenizer.apply_chat_template(messages[: turn + 1], return_dict=False)[:-1]  # without the newline
        rows.append({"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]})
    return rows


def test_split_chats_equal_the_reference_on_four_workers_and_stay_in_one_step(tmp_path):
    chats = [long_chat(turns, seed) for seed, turns in enumerate((4, 1, 3))]
    job = job_under("qwen3", tmp_path, [{"messages": chat} for chat in chats])
    rows = [served_rows(AutoTokenizer.from_pretrained(tmp_path / "base"), chat) for chat in chats]
    model = reference.load(tmp_path / "base")
    expected = reference.gradients(model, [row for chat in rows for row in chat])
    for step in step_on(4, job, "parallel.context=2", "train.micro_tokens=256"):
        reference.assert_equal(step, *expected)
        assert step.shares_prefixes is True
    run = train_on(4, job, "parallel.context=2", "train.batch_size=2")
    steps = reference.train(model, [rows[0] + rows[1], rows[2]], [1e-3] * 2)
    assert run.losses == pytest.approx([loss for loss, _ in steps], rel=1e-5)


def _attention_flops(query, key, *_, **__):
    return 4 * math.prod(query) * key[-2]


# The counter does not know the CPU's attention kernel, a product that is added in place, or oneDNN's product,
# which AMD processors use.
MORE_FLOPS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest, **__: (
        2 * _attention_flops(*rest)
    ),
    torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[-1],
    torch.ops.mkldnn._linear_pointwise: lambda inputs, weight, *_, **__: 2 * math.prod(inputs) * weight[0],
}


def flops_of_the_first_step(spec, host):
    worker = start_worker(spec, host)
    batch = StoredRows(worker).take(1, save=None)
    examples, micro_batches = batch.examples, batch.micro_batches
    with FlopCounterMode(display=False, custom_mapping=MORE_FLOPS) as counter:
        accumulate_gradients(worker, examples, 1, micro_batches=micro_batches)
    return counter.get_total_flops()


@pytest.mark.slow
def test_an_eight_turn_reasoning_chat_costs_little_more_than_its_distinct_tokens(tmp_path):
    def flops(*overrides):
        return on_ranks(1, flops_of_the_first_step, spec_of(job, "parallel.workers=1", *overrides))[0]

    job = job_under("qwen3", tmp_path, [{"messages": long_chat(8, 0)}], hidden_size=384, intermediate_size=1024)
    rows = served_rows(AutoTokenizer.from_pretrained(tmp_path / "base"), long_chat(8, 0))
    distinct = len({tuple(row["input_ids"][: end + 1]) for row in rows for end in range(len(row["input_ids"]))})
    targets = sum(label != -100 for row in rows for label in row["labels"])
    as_one_example = write_rows(tmp_path / "one.jsonl", token_rows([(distinct - targets, targets)]))
    least = flops(f"data.train={as_one_example}")
    shared, unshared = flops() / least, flops("train.share_prefixes=false") / least
    print(f"{distinct} distinct tokens: {shared:.2f}x with sharing, {unshared:.2f}x without")
    assert shared <= 1.3 < 2 < unshared
