"""A stored prompt is shown as the chat that it was made from."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from raytrain_app.reporting.online.chats import ShownTurn
from raytrain_app.reporting.page.turns import prompt_turns, reply_turns
from tests.support import templates
from tests.support.pages import MARKUP
from tests.support.templates import TOOLS, assistant, result, user

CHAT = [user(f"first {MARKUP}"), assistant("an answer"), user("second,\nin two lines")]


def rendered(name, chat, **options):
    template = templates.template(name)
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return render_jinja_template([chat], chat_template=template, add_generation_prompt=True, **tokens, **options)[0][0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "phi3", "deepseekv3", "cohere"])
def test_the_turns_of_common_templates_are_the_chats_own(name):
    turns = [turn for turn in prompt_turns(rendered(name, CHAT)) if turn.role != "system"]
    assert [{"role": turn.role, "content": turn.text} for turn in turns] == CHAT


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_calls_and_their_results_are_turns(name):
    chat = [user("depth?"), assistant("", ports=["north"]), result("3 m")]
    *_, call, returned = prompt_turns(rendered(name, chat, tools=TOOLS))
    assert (call.role, call.text, call.calls) == ("assistant", "", ['depth(bay="north")'])
    assert (returned.role, returned.text.strip('"')) == ("tool", "3 m")


@pytest.mark.parametrize(
    "text",
    [
        "Q: <b>what</b>?\nA:",
        '{"name": "Ada", "born": 1815}',
        '{"name": "f", "arguments": {}, "note": 1}',
        '<tool_call>{"name": "f", "argu</tool_call>',
        "[" * 5000,
    ],
)
def test_any_other_text_is_shown_as_it_is(text):
    assert prompt_turns(text) == [ShownTurn("prompt", text)] and reply_turns(text) == [ShownTurn(None, text)]
