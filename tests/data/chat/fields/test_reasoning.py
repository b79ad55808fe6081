"""`data.reasoning`, under templates with and without a place for reasoning."""

import pytest

from raytrain_app.data.chat.fields.reasoning import WRITTEN_INLINE
from raytrain_app.data.rows import UnfitJob
from tests.support import templates
from tests.support.encoding import encode, encoder_under, under_earlier_rules
from tests.support.templates import TOOLS, assistant, user

PLAIN = [user("Tide?"), assistant("High."), user("Later?"), assistant("Low.")]
THOUGHTFUL = [PLAIN[0], assistant("High.", "Full moon."), PLAIN[2], assistant("Low.", "It turns.")]
INLINE = [
    PLAIN[0],
    assistant("<think>\nFull moon.\n</think>\n\nHigh."),
    PLAIN[2],
    assistant("<think>\nIt turns.\n</think>\n\nLow."),
]


def examples(encoder, messages):
    return [(each.content(), each.references) for each in encoder.encode({"messages": messages}).examples]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "gemma3"])
def test_reasoning_that_has_no_place_is_trained_inline(name):
    encoder = encoder_under(name)
    encoded = encoder.encode({"messages": THOUGHTFUL})
    (example,) = encoded.examples
    tokenizer = encoder.vocabulary.tokenizer
    expected = tokenizer.apply_chat_template(INLINE, chat_template=templates.template(name), return_dict=False)
    assert example.input_ids.tolist() == expected and example.references == ["Low."]
    assert examples(encoder, THOUGHTFUL) == examples(encoder, INLINE)
    assert encoded.warnings == {WRITTEN_INLINE} and not encoded.unused_fields
    confirmed = encoder_under(name, reasoning="inline")
    assert examples(confirmed, THOUGHTFUL) == examples(encoder, INLINE)
    assert not confirmed.encode({"messages": THOUGHTFUL}).warnings


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_drop_trains_on_the_answers_alone(name):
    encoder = encoder_under(name, reasoning="drop")
    assert examples(encoder, THOUGHTFUL) == examples(encoder, INLINE) == examples(encoder_under(name), PLAIN)
    assert encoder.encode({"messages": THOUGHTFUL}).unused_fields == {"message.reasoning_content"}


def test_the_untrained_part_of_a_reply_stays_the_same_characters():
    parts = [{"type": "text", "text": "Quito,", "weight": 0}, {"type": "text", "text": " Lima"}]
    _, targets = encode({"messages": [PLAIN[0], assistant(parts, "Hm")]})
    assert targets == ["<think>\nHm\n</think>\n\n", " Lima<|im_end|>"]


def test_reasoning_before_a_call_that_can_have_no_text_is_refused_with_a_fix_that_works():
    row = {"messages": [PLAIN[0], assistant("", "Hm", ["Cork"])], "tools": TOOLS}
    with pytest.raises(UnfitJob, match=r"leaves out the reasoning.* of message 2 .* set data\.reasoning: drop"):
        encoder_under("llama3_1").encode(row)
    assert encoder_under("llama3_1", reasoning="drop").encode(row).examples


def test_a_stored_run_keeps_its_tokens():
    earlier = under_earlier_rules(encoder_under("qwen2_5"))
    context = [PLAIN[0], THOUGHTFUL[1] | {"weight": 0}, *PLAIN[2:]]
    assert examples(earlier, context) == examples(earlier, [PLAIN[0], PLAIN[1] | {"weight": 0}, *PLAIN[2:]])
    with pytest.raises(UnfitJob, match="leaves out the reasoning"):
        earlier.encode({"messages": THOUGHTFUL})
