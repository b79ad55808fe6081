"""Every value inside a chat reaches the examples, or its field is named as unused, or the row is refused."""

import copy

import pytest

from raytrain_app.data.chat.reading import read_chat
from raytrain_app.data.rows import BadRow, UnfitJob
from tests.support import templates
from tests.support.encoding import encode, encoder_for, encoder_under, under_earlier_rules
from tests.support.templates import TOOLS, assistant, result, user

TALK = [user("Peru?"), assistant("Lima.")]
CALL = {"id": "call00001", "index": 0, "type": "function", "function": {"name": "depth", "arguments": {"bay": "Cork"}}}
CACHED = {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
DECORATED = {
    "messages": [
        {"role": "system", "content": [CACHED], "name": "desk"},
        user("Peru?") | {"name": "Ann", "weight": 0, "meta": {"lang": "en", "votes": [3, 4]}},
        assistant("Lima.", "Andes") | {"weight": 0, "model": "m1"},
        user("Depth?") | {"timestamp": "noon"},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "refusal": None, "weight": 1},
        result("31") | {"status": 200},
        assistant([{"type": "thinking", "thinking": "Read", "signature": "s"}, {"type": "text", "text": "Deep."}]),
        user("Thanks."),
    ],
    "tools": [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}],
    "chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low", "mood": "calm"},
}


def each_change(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for where, item in each_change(value[key], (*path, key)):
                changed = copy.copy(value)
                changed[key] = item
                yield where, changed
    elif isinstance(value, str):
        yield path, value[:-1] + "Q"
    elif value is not None:
        yield path, (not value) if isinstance(value, bool) else 1 - value


def field_at(path):
    keys = [key for key in path if isinstance(key, str)]
    if keys[0] == "chat_template_kwargs":
        return ".".join(keys[:2])
    if keys[0] == "tools":
        return f"tool.{keys[-1]}"
    if keys[1] == "tool_calls":
        return f"call.{keys[3] if keys[2] == 'function' else keys[2]}"
    return f"part.{keys[2]}" if keys[1] == "content" and len(keys) > 2 else f"message.{keys[1]}"


def outcome(encoder, row):
    encoded = encoder.encode(row)
    return [(each.input_ids.tolist(), each.labels.tolist()) for each in encoded.examples], encoded.unused_fields


SOME = ["qwen3", "gptoss", "qwen2_5", "lfm2_2_5_vl_v2"]
OTHERS = [pytest.param(name, marks=pytest.mark.release) for name in templates.names() if name not in SOME]


@pytest.mark.parametrize("targets", ["replies", "last"])
@pytest.mark.parametrize("name", SOME + OTHERS)
def test_a_change_to_any_value_changes_the_examples_or_is_named_or_refused(name, targets):
    encoder = encoder_under(name, targets=targets)
    try:
        examples, named = outcome(encoder, DECORATED)
    except BadRow as error:
        assert name not in SOME and "the chat template" in str(error)
        return
    without_effect = set()
    for path, row in each_change(DECORATED):
        try:
            changed, named_now = outcome(encoder, row)
        except BadRow:
            continue
        if changed == examples:
            without_effect.add(field_at(path))
            assert field_at(path) in named | named_now, path
    assert named <= without_effect


def test_only_the_fields_that_hold_something_and_are_not_rendered_are_named():
    empty = {"name": "", "refusal": None, "annotations": [], "audio": {"id": None}, "functions": ""}
    row = {"messages": [TALK[0] | {"id": 7}, TALK[1] | empty | {"weight": 1}], "chat_template_kwargs": {"mood": None}}
    assert encoder_for().encode(row).unused_fields == {"message.id"}
    naming = "{% for m in messages %}{{ m.name if m.role == 'user' }}:{{ m.content }}</s>{% endfor %}"
    encoder = encoder_for(chat_template=naming)
    assert not encoder.encode({"messages": [TALK[0] | {"name": "Ann"}, TALK[1]]}).unused_fields
    assert encoder.encode({"messages": [TALK[0], TALK[1] | {"name": "Bot"}]}).unused_fields == {"message.name"}


def test_template_arguments_are_named_where_no_template_applies():
    row = {"prompt": "a", "completion": "b", "chat_template_kwargs": {"enable_thinking": False}}
    assert encoder_for(pair=True).encode(row).unused_fields == {"chat_template_kwargs.enable_thinking"}


def test_a_field_of_a_call_reaches_a_template_that_reads_it():
    calling = {"role": "assistant", "tool_calls": [CALL | {"function": CALL["function"] | {"content_type": "code"}}]}
    encoder = encoder_under("gptoss")
    encoded = encoder.encode({"messages": [TALK[0], calling], "tools": TOOLS})
    assert "commentary code<|message|>" in encoder.vocabulary.tokenizer.decode(encoded.examples[0].input_ids)
    assert encoded.unused_fields == {"call.id", "call.index", "tool.type"}


def reply_with(**fields):
    return [TALK[0], TALK[1] | fields]


def question_with(**fields):
    return [TALK[0] | fields, TALK[1]]


VIDEO = {"type": "video", "video": "clip.mp4"}
SILENT_THOUGHT = [{"type": "thinking", "thinking": "Hm", "weight": 0}, {"type": "text", "text": "Lima."}]


@pytest.mark.parametrize(
    ("messages", "name", "data"),
    [
        (reply_with(refusal="No."), "message.refusal", {}),
        (reply_with(reasoning_content="Andes", reasoning="Coast"), "message.reasoning", {}),
        (reply_with(reasoning_details=[{"text": "Andes"}]), "message.reasoning_details", {}),
        (reply_with(function_calls="tide()"), "message.function_calls", {}),
        (reply_with(audio={"id": "a1"}), "message.audio", {}),
        (reply_with(masked=True), "message.masked", {}),
        (reply_with(train="false"), "message.train", {}),
        (reply_with(content=SILENT_THOUGHT), "part.weight", {}),
        (reply_with(tool_calls=[{"name": "depth", "args": {"bay": "Cork"}}]), "call.args", {}),
        (question_with(images=["red.png"]), "message.images", {}),
        ([{"human": "Peru?", "assistant": "Lima.", "loss": False}], "message.loss", {}),
        (question_with(train=True), "message.train", {}),
        (question_with(weight=0), "message.weight", {"targets": "all"}),
        ([*TALK, {"role": "tool", "content": [VIDEO]}], "part.video", {}),
        (reply_with(content=[CACHED | {"weight": 0}, CACHED]), "part.weight", {"pair": True}),
    ],
)
def test_a_field_that_could_change_what_is_learned_stops_the_job_until_it_is_ignored(messages, name, data):
    row = {"messages": messages}
    data = data | {"chat_template": "chatml"}
    with pytest.raises(UnfitJob, match=rf"^{name} .* set data.ignore: \[{name}\]"):
        encode(row, **data)
    ignoring = encoder_for(ignore=[name], **data)
    examples, named = outcome(ignoring, row)
    assert name in named
    assert outcome(under_earlier_rules(encoder_for(**data)), row)[0] == examples


def test_video_and_audio_parts_are_refused_with_the_cause():
    for part in (VIDEO, {"type": "input_audio", "input_audio": {"data": "AAAA"}}):
        with pytest.raises(BadRow, match=f"message 1 has a part of type '{part['type']}', and raytrain reads only"):
            encode({"messages": question_with(content=[part, CACHED])})


@pytest.mark.parametrize(
    ("part", "names"),
    [
        ({"type": "image_url", "image_url": {"url": "red.png", "detail": "low"}}, {"part.detail"}),
        ({"type": "image_url", "value": "red.png"}, set()),
        ({"type": "image", "index": 0, "text": None}, {"part.index"}),
    ],
)
def test_the_other_fields_of_an_image_part_are_named(part, names):
    assert {field.name for field in read_chat("messages", question_with(content=[part, CACHED])).unused} == {
        *names,
        "part.cache_control",
    }


def test_the_weights_of_a_prompts_messages_are_named():
    row = {"prompt": [*reply_with(weight=1), TALK[0]], "completion": [TALK[1]]}
    assert encoder_for().encode(row).unused_fields == {"message.weight"}
    assert not encoder_for(targets="all").encode(row | {"prompt": [*TALK, TALK[0]]}).unused_fields


def test_rows_of_one_shape_are_probed_once(monkeypatch):
    encoder = encoder_under("qwen2_5")
    template = encoder.renderer.template
    renders = []
    render = template.text
    monkeypatch.setattr(template, "text", lambda chat, **options: renders.append(1) or render(chat, **options))
    counts = []
    for fields in ({}, {}, {"id": "a"}, {"id": "b"}):
        renders.clear()
        encoded = encoder.encode({"messages": question_with(**fields)})
        counts.append(len(renders))
    assert counts[2] > counts[3] == counts[1] and encoded.unused_fields == {"message.id"}
