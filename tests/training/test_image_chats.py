"""Chats with images, against each model's own processor and forward pass."""

import base64
import io
from functools import partial
from unittest.mock import patch

import pytest
import torch

from raytrain_app import JobError, load_job, plan
from raytrain_app.api import preview
from raytrain_app.prepare.used_model.finished import FinishedRun
from raytrain_app.storage.location import Location
from raytrain_app.tools.check.miniature import narrow_config, write_miniature
from raytrain_app.tools.inference.chat import chat
from raytrain_app.tools.inference.local_model import LocalModel
from tests.objectives.test_classify import stop_after_two_steps
from tests.support import reference
from tests.support.images import VISION_LANGUAGE, chat_loss, image_rows, load_vision_language, served_inputs
from tests.support.jobs import LORA, job_dict, read_lines, spec_of, step_on, train_on
from tests.tools.inference.test_predict import predicted

TOWER = "model.vision=train"


def asks(*parts):
    content = [
        {"type": "image", "image": f"pictures/{part}.png"} if isinstance(part, int) else {"type": "text", "text": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def says(text):
    return {"role": "assistant", "content": text}


CHATS = [
    {"messages": [asks(0, "what colour?"), says("red")]},
    {"messages": [{"role": "user", "content": "the sky?"}, says("blue, or green at night")]},
    {"messages": [asks(1, "what colour?"), says("green")]},
    {"messages": [asks("is ", 2, " or ", 3, " blue?"), says("the first"), asks(4, "and this?"), says("no")]},
    {"messages": [{"role": "user", "content": "who asks?"}, says("the user")]},
]


@pytest.fixture
def job_of(tiny_with_eyes, tmp_path):
    image_rows(tmp_path, 5)
    return lambda family, rows=CHATS: job_dict(tmp_path, tiny_with_eyes(family), rows)


def plain(job, tmp_path, trains_tower=False):
    model, processor = load_vision_language(job["model"]["path"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad = trains_tower or name.startswith(("lm_head", "model.language_", "model.text_"))
    return model, partial(chat_loss, processor=processor, images_in=tmp_path)


@pytest.mark.cases(fast=1, ci=5)
@pytest.mark.parametrize("family", VISION_LANGUAGE)
@pytest.mark.parametrize(
    ("workers", "settings"),
    [(1, []), (3, [LORA, TOWER, "train.micro_tokens=50"]), (4, [TOWER, "train.recompute=all", "parallel.shard=2"])],
)
def test_a_packed_step_equals_the_reference_though_some_ranks_have_no_image(
    job_of, tmp_path, family, workers, settings
):
    job = job_of(family)
    assert spec_of(job, *settings).packed
    steps, (model, loss) = step_on(workers, job, *settings), plain(job, tmp_path, TOWER in settings)
    if LORA in settings:
        reference.with_lora(model, 3, 5, steps[0].adapter)
    expected_loss, expected = reference.gradients(model, CHATS, loss=loss)
    assert any(each.any() for name, each in expected.items() if "vis" in name) == (TOWER in settings)
    for step in steps:
        reference.assert_equal(step, expected_loss, expected)


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize("family", ["gemma3", "qwen3-vl"])
def test_a_model_whose_images_cannot_be_packed_is_still_exact(job_of, tmp_path, family):
    job, target = job_of(family), "raytrain_app.model.kinds.vision_language.ImageChatCollator"
    broken = (
        patch(f"{target}._number_positions", None)
        if family == "qwen3-vl"
        else patch("raytrain_app.model.packed.attention.spans.Spans.add_full_attention")
    )
    with broken:
        assert not spec_of(job, "model.config.text_config.max_position_embeddings=255").packed
        steps = step_on(3, job, "model.config.text_config.max_position_embeddings=255")
    model, loss = plain(job, tmp_path)
    reference.assert_equal(steps[0], *reference.gradients(model, CHATS, loss=loss))


@pytest.mark.release
def test_chats_with_an_image_after_their_last_reply_are_exact_when_prefixes_are_shared(job_of):
    job = job_of("qwen3-vl", [{"messages": [asks(0, "what?"), says(text), asks(1, "this?")]} for text in ("a", "red")])
    (shared,), (apart,) = (step_on(1, job, "data.targets=all", f"train.share_prefixes={way}") for way in (True, False))
    assert shared.shares_prefixes
    reference.assert_equal(shared, apart.loss, apart.gradients)


@pytest.mark.cases(ci=1)
@pytest.mark.parametrize("family", VISION_LANGUAGE)
def test_a_resumed_run_equals_the_reference_and_replies_as_plain_transformers_does(job_of, tmp_path, family):
    job = job_of(family)
    own = ["train.batch_size=3", "train.steps=4", "train.optimizer={eps: 1e-4}", f"data.eval={job['data']['train']}"]
    own += ["eval={metrics: [exact_match], max_new_tokens: 6, batch_size: 2}"]
    train_on(4, job, *own, task=stop_after_two_steps)
    run = train_on(3, job, *own)
    model, loss = plain(job, tmp_path)
    expected = reference.train(model, [CHATS[:3], CHATS[3:]] * 2, [1e-3] * 4, loss=loss, eps=1e-4)
    assert "Resuming after step 2" in run.notices and "vision tower and its projector are frozen" in run.notices
    assert run.losses == pytest.approx([value for value, _ in expected], rel=2e-5)
    exported, processor = load_vision_language(run.folder / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=1e-4, atol=2e-5)

    def reply(messages):
        inputs = served_inputs(processor, messages, tmp_path, as_prompt=True)
        tokens = exported.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
        return processor.decode(tokens, skip_special_tokens=True).strip()

    replies = [reply(row["messages"][:-1]) for row in CHATS]
    assert [each["text"] for each in read_lines(run.folder / "generations.jsonl")] == replies
    assert [row["prediction"] for row in predicted(run.folder, job["data"]["train"], tmp_path / "out.jsonl")] == replies


@pytest.mark.slow
def test_an_adapter_tells_images_apart_in_chat_with_the_processor_that_the_job_set(
    job_of, tmp_path, monkeypatch, capsys
):
    from peft import AutoPeftModel

    rows = [{"q": "what colour?", "a": colour, "photo": f"pictures/{n}.png"} for n, colour in enumerate(["red", "a"])]
    settings = [
        "data.prompt='{q}'",
        "data.completion='{a}'",
        "data.image=photo",
        "model.processor.do_image_splitting=false",
    ]
    run = train_on(1, job_of("smolvlm", rows), *settings, "model.lora={}", "train.steps=60", "train.learning_rate=0.01")
    _, processor = load_vision_language(run.folder / "model")
    assert not processor.image_processor.do_image_splitting
    inputs = served_inputs(processor, [asks(1, "what colour?")], tmp_path, as_prompt=True)
    tokens = AutoPeftModel.from_pretrained(run.folder / "adapter").generate(**inputs, max_new_tokens=1)
    assert processor.decode(tokens[0, -1:]) == "a"

    monkeypatch.chdir(tmp_path)
    typed = [
        "/image gone.png",
        "/image pictures/0.png",
        "what colour?",
        "/clear",
        "/image 'pictures/1.png'",
        "what colour?",
    ]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(typed)))
    generator = LocalModel(FinishedRun.open(str(run.folder)))
    capsys.readouterr()
    chat(generator, 5, None)
    shown = capsys.readouterr()
    assert shown.out.split() == ["red", "a"] and "there is no file for the image gone.png" in shown.err
    assert generator.answer('{"q": "what colour?", "photo": "pictures/0.png"}', 5) == "red"


def test_every_way_of_giving_an_image_makes_the_same_example(job_of, tmp_path):
    content, path, text = (tmp_path.joinpath("pictures/0.png").read_bytes(), "pictures/0.png", "what colour?")
    url = "data:image/png;base64," + base64.b64encode(content).decode()

    def with_part(part, **columns):
        return {
            "messages": [{"role": "user", "content": [part, {"type": "text", "text": text}]}, says("red")],
            **columns,
        }

    rows = [
        CHATS[0],
        with_part({"type": "image"}, images=[path]),
        with_part({"type": "image_url", "image_url": {"url": url}}),
        with_part({"type": "image_url", "value": path}),
        with_part({"type": "image", "value": path}, images=[path]),
        with_part({"type": "image", "base64": url.partition(",")[2]}),
        with_part({"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}}),
        {"messages": [{"role": "user", "content": f"<image>{text}"}, says("red")], "images": [str(tmp_path / path)]},
        {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "red"}], "image": path},
        {"prompt": text, "completion": "red", "image": {"path": "pictures\\0.png", "bytes": None}},
    ]
    job = job_of("gemma3", rows)
    examples = spec_of(job).train.take(range(len(rows)))
    assert {(example.content(), *map(bytes, example.images)) for example in examples} == {
        (examples[0].content(), content)
    }
    assert "<image_soft_token>(x4)" in preview(job)["samples"][0]["parts"][0]["text"]
    without = preview(job, ["model.vision=none"])
    (text_alone,) = preview(job_of("gemma3", [{"prompt": text, "completion": "red"}]))["samples"]
    assert {each["text"] for each in without["samples"]} == {text_alone["text"]}
    assert without["tokens"] == len(rows) * len(text_alone["input_ids"])
    assert any("left out, since model.vision is none" in finding for finding in without["findings"])


@pytest.mark.parametrize("settings", [["model.vision=none"], ["data.ignore=[images]"]])
def test_a_typed_mark_is_left_out_with_its_image(tiny, tmp_path, settings):
    rows = [
        {"prompt": "<image>\nwhat colour?", "completion": "an <image>", "images": ["a.png"]},
        {"prompt": "what colour?\n<image>", "completion": "an <image>", "images": ["a.png"]},
        {"prompt": "what is <image>?", "completion": "a tag", "images": []},
    ]
    first, second, tag = preview(job_dict(tmp_path, tiny("llama"), rows), ["data.chat_template=chatml", *settings])[
        "samples"
    ]
    assert first["text"] == second["text"] and "user\nwhat colour?<|im_end|>" in first["text"]
    assert "an <image>" in first["target_text"]
    assert ("what is <image>?" in tag["text"]) == (settings == ["model.vision=none"])


@pytest.mark.parametrize("special_tokens", ["error", "text"])
def test_the_image_token_is_ordinary_text_in_a_reply(job_of, special_tokens):
    reply = "A map stands here: <image>"
    rows = [
        {"messages": [{"role": "user", "content": "<image>Write it."}, says(reply)], "images": ["pictures/0.png"]},
        {"prompt": "Write it.", "completion": reply},
    ]
    job = job_of("smolvlm", rows)
    shown = preview(job, [f"data.special_tokens={special_tokens}"])
    image_token = load_vision_language(job["model"]["path"])[1].image_token_id
    assert [each.get("images") for each in shown["samples"]] == [1, None] and not shown["findings"]
    for sample in shown["samples"]:
        assert sample["target_text"] == f"{reply}<|im_end|>" and image_token not in sample["labels"]


def test_a_plan_counts_a_trained_towers_weights_and_activations(job_of):
    frozen, trained = (plan(job_of("smolvlm"), ["train.recompute=none", *more]) for more in ([], [TOWER]))
    assert frozen.trained_parameters < trained.trained_parameters == trained.parameters == frozen.parameters
    assert frozen.memory_bytes["activations"] < trained.memory_bytes["activations"]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (CHATS[0], ["parallel.context=2"], "can't be split, since the model puts an image's features into the whole"),
        ({"messages": [asks(0), says("red")]}, ["model.vision=none"], "line 1: the prompt has nothing but images"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "file": "a.png"}]}, says("red")]},
            ["model.vision=frozen"],
            "an image part names no image",
        ),
        (CHATS[0], ["data.chat_template=chatml"], "line 1: the chat template"),
        (CHATS[0], ["model.processor.image_seq_len=3"], "model.processor: the model refuses"),
        (CHATS[0], ["data.max_length=12", "data.overlong=truncate"], "no row has a target within the length limit"),
        (CHATS[0] | {"images": ["pictures/1.png"]}, [], "0 places for an image, but the row lists 1 image"),
        ({"text": "a", "image": "pictures/0.png"}, [], "needs a chat and a chat template"),
        ({"prompt": "<image>", "completion": "a"}, ["model.vision=frozen"], "has <image> where there is no image"),
        ({"prompt": "a", "completion": "a", "image": "https://example.com/a.png"}, [], "web address, which is never"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(job_of, row, settings, message):
    with pytest.raises(JobError, match=message):
        spec_of(job_of("smolvlm", [row]), *settings)


PROJECTOR = "model.lora={rank: 3, alpha: 5, also_train: [merger]}"


@pytest.mark.cases(fast=1, ci=1)
@pytest.mark.parametrize(
    ("family", "projector"),
    [("qwen2.5-vl", "visual.merger"), ("smolvlm", "connector"), ("gemma3", "multi_modal_projector")],
)
def test_a_projector_trains_whole_beside_an_adapter_though_a_rank_has_no_image(job_of, tmp_path, family, projector):
    job, settings = job_of(family, CHATS[:3]), [LORA, f"model.lora.also_train=[{projector.rpartition('.')[2]}]"]
    assert spec_of(job, *settings).packed
    steps, (model, loss) = step_on(3, job, *settings), plain(job, tmp_path)
    reference.with_lora(model, 3, 5, steps[0].adapter).model.get_submodule(projector).requires_grad_()
    expected_loss, expected = reference.gradients(model, CHATS[:3], loss=loss)
    assert any(gradient.any() for name, gradient in expected.items() if projector in name)
    for step in steps:
        reference.assert_equal(step, expected_loss, expected)


@pytest.mark.slow
def test_both_exports_have_the_trained_projector_and_the_limit_on_pixels(job_of, tmp_path):
    from peft import AutoPeftModel

    job = job_of("qwen2.5-vl", CHATS[:3])
    settings = [PROJECTOR, "model.processor.size.longest_edge=576", f"data.eval={job['data']['train']}"]
    run = train_on(1, job, *settings, "train.steps=2", "train.learning_rate=0.01")
    merged, processor = load_vision_language(run.folder / "model")
    assert processor.image_processor.size.longest_edge == 576
    before = plain(job, tmp_path)[0].state_dict()
    changed = [name for name, value in merged.state_dict().items() if not torch.equal(value, before[name])]
    assert [name for name in changed if "visual" in name] == [name for name in before if "merger" in name]
    for model in (merged, AutoPeftModel.from_pretrained(run.folder / "adapter").eval()):
        loss = chat_loss(model, CHATS[:3], processor, tmp_path).item()
        assert loss == pytest.approx(run.metrics["eval_loss"], rel=1e-5)
    assert preview(job, [PROJECTOR, "name=next", f"model.init_from={run.folder}"])["examples"] == 3
    with pytest.raises(JobError, match=r"also_train: the adapter in model\.init_from has .*merger"):
        preview(job, [LORA, "name=next", f"model.init_from={run.folder}"])
    job = job_of("qwen2.5-vl", CHATS[1:2])
    with pytest.raises(JobError, match="text never reaches merger"):
        preview(job, [PROJECTOR, "name=text"])
    with pytest.raises(JobError, match=r"model\.processor: this job trains on no images"):
        preview(job, ["model.processor.max_pixels=576", "name=text"])


def test_the_miniature_of_a_check_leaves_out_the_projector_that_its_text_never_reaches(job_of, tmp_path):
    job = load_job(job_of("qwen2.5-vl"), [LORA, "model.lora.also_train=[merger, lm_head]"])
    miniature = write_miniature(job, narrow_config(job), Location.of(tmp_path / "check"), workers=1)
    assert miniature.model.lora.also_train == ["lm_head"]
