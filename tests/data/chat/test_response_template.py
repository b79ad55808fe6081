"""The settings by which `transformers` parses replies, on replies that are written out here."""

from functools import cache

import pytest

from raytrain_app.data.chat.replies.response_template import SampleReplies
from tests.support import templates
from tests.support.encoding import encoder_for
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.templates import TOOLS, user

GALWAY = '<tool_call>\n{"name": "depth", "arguments": {"bay": "Galway"}}\n</tool_call>'
NESTED = '<tool_call>\n{"name": "map.bay", "arguments": {"at": {"x": "}"}}}\n</tool_call>'


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


@cache
def derived(encoder):
    return SampleReplies(encoder.renderer.template, encoder.vocabulary).response_template()


def encoder_named(name):
    if name == "chatml":
        return encoder_for(stops=["<|im_end|>"], chat_template="chatml")
    tokenizer = templates.add_tokens(tiny_tokenizer(templates.template(name)), name)
    return encoder_for(tokenizer, stops=templates.stops_of(name))


def parsed(name, reply):
    encoder = encoder_named(name)
    renderer = encoder.renderer
    tokenizer, settings = renderer.template.tokenizer, derived(encoder)
    options = {"chat_template": renderer.template.source, "add_generation_prompt": True}
    prompt = tokenizer.apply_chat_template([user("Deep?")], TOOLS, **options).input_ids
    message = tokenizer.parse_response(tokenizer.encode(reply), settings, prefix=prompt)
    return {key: value for key, value in message.items() if value and key != "role"}


@pytest.mark.parametrize("name", ["chatml", "qwen3"])
@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ("Very {deep}.", {"content": "Very {deep}."}),
        ("<think>\nAsk.\n</think>\n\nVery.", {"reasoning_content": "Ask.", "content": "Very."}),
        (GALWAY, {"tool_calls": [call("depth", bay="Galway")]}),
        (
            f"<think>\nAsk.\n</think>\n\nWait.\n{GALWAY}\n{NESTED}",
            {
                "reasoning_content": "Ask.",
                "content": "Wait.",
                "tool_calls": [call("depth", bay="Galway"), call("map.bay", at={"x": "}"})],
            },
        ),
    ],
    ids=["text", "reasoning", "call", "all"],
)
def test_a_reply_is_read_as_text_reasoning_and_calls(name, reply, message):
    assert parsed(name, reply + "<|im_end|>") == message


def test_a_call_without_tags_is_read():
    reply = '{"name": "depth", "parameters": {"bay": "Galway"}}<|eot_id|>'
    assert parsed("llama3_1", reply) == {"tool_calls": [call("depth", bay="Galway")]}


@pytest.mark.parametrize("length", [5, 25, 50])
def test_a_call_that_is_cut_short_does_not_fail_the_request(length):
    assert call("depth", bay="Galway") not in parsed("chatml", GALWAY[:length]).get("tool_calls", [])


def test_a_template_of_plain_text_needs_none():
    assert derived(encoder_for(tiny_tokenizer(CHATML))) is None


@pytest.mark.parametrize("name", templates.names())
def test_no_template_fails_the_export(name):
    derived(encoder_named(name))
