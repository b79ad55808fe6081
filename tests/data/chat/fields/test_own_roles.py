"""A chat that the model's template renders is trained, whatever its roles and fields."""

import pytest

from raytrain_app.data.formats.questions import Questions
from raytrain_app.data.rows import BadRow
from tests.support import templates
from tests.support.encoding import encode, encoder_for, encoder_under, under_earlier_rules
from tests.support.models import CHATML
from tests.support.templates import assistant, user

OLMO = [
    {"role": "system", "content": "You are a clerk.", "functions": '[{"name": "tide"}]'},
    user("Tide in Cork?"),
    {"role": "assistant", "content": None, "function_calls": 'tide(port="Cork")'},
    {"role": "environment", "content": "high"},
    assistant("High."),
]
CALL = '<function_calls>tide(port="Cork")</function_calls>'


@pytest.mark.parametrize(("name", "opening"), [("olmo3_instruct", ""), ("olmo3_think", "\n</think>\n\n")])
def test_olmos_own_form_of_a_tool_chat_is_trained_as_it_is_served(name, opening):
    encoder = encoder_under(name)
    tokenizer = encoder.vocabulary.tokenizer
    encoded = encoder.encode({"messages": OLMO})
    options = {"chat_template": templates.template(name), "add_generation_prompt": True, "return_dict": False}
    prompts = [tokenizer.apply_chat_template(OLMO[:turn], **options) for turn in (2, 4)]
    found = templates.replies_in(encoded.examples)
    assert [context for context, _ in found] == prompts
    replies = [tokenizer.decode(reply).strip() for _, reply in found]
    assert replies == [f"{opening}{text}{tokenizer.eos_token}".strip() for text in (CALL, "High.")]
    assert not encoded.unused_fields and not encoded.warnings
    assert encoder.encode({"messages": OLMO[:3]}).examples[-1].references == [CALL]
    assert encoder.encode_question(*Questions(encoder.data, "messages").read({"messages": OLMO})) == prompts[1]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (OLMO[:3], r"message 3 has no text; .* writes none of its fields \(function_calls\)"),
        ([OLMO[1], OLMO[4], *OLMO[3:]], "message 3 has the role 'environment', which the chat template leaves out"),
    ],
)
def test_a_template_that_does_not_write_them_is_named_as_the_cause(messages, cause):
    encoder = encoder_under("qwen2_5")
    with pytest.raises(BadRow, match=cause):
        encoder.encode({"messages": messages})
    with pytest.raises(BadRow, match=cause):
        encoder.encode_question(*Questions(encoder.data, "messages").read({"messages": [*messages, OLMO[1]]}))


def test_a_role_that_the_template_prints_without_knowing_it_is_context_and_is_pointed_out():
    messages = [user("Peru?"), {"role": "Asistant", "content": "Quito."}, assistant("Lima.")]
    text, targets = encode({"messages": messages})
    assert "<|im_start|>Asistant\nQuito." in text and targets == ["Lima.<|im_end|>"]
    (warning,) = encoder_for().encode({"messages": messages}).warnings
    assert "the role 'Asistant'" in warning
    with pytest.raises(BadRow, match="if the role 'Asistant' is the model's, rename it to assistant"):
        encode({"messages": messages[:2]})


def test_a_result_keeps_its_role_under_a_template_that_has_no_other_word_for_it():
    row = {"messages": [user("Tide?"), {"role": "observation", "content": "high"}, assistant("High.")]}
    source = "{% set roles = ['observation'] %}" + CHATML
    assert "<|im_start|>observation\n" in encode(row, chat_template=source)[0]
    earlier = under_earlier_rules(encoder_for(chat_template=source))
    assert earlier.encode(row).examples[0].content() == encoder_for().encode(row).examples[0].content()


REFUSALS = [assistant(None) | {"refusal": "No."}, assistant([{"type": "refusal", "refusal": "No."}])]


@pytest.mark.parametrize("reply", REFUSALS)
def test_a_refusal_is_the_replys_text(reply):
    assert encode({"messages": [user("Peru?"), reply]})[1] == ["No.<|im_end|>"]


@pytest.mark.parametrize("messages", [OLMO[:3], [OLMO[1], *OLMO[3:]], *([OLMO[1], reply] for reply in REFUSALS)])
def test_a_stored_run_skips_the_rows_that_it_began_without(messages):
    with pytest.raises(BadRow, match="this run's release did not read"):
        under_earlier_rules(encoder_under("olmo3_instruct")).encode({"messages": messages})
