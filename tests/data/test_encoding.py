"""What the model sees, and what it is scored on."""

import pytest
from transformers import AutoTokenizer

from raytrain_app import JobError
from raytrain_app.data.formats.forms import PROMPT_COMPLETION, PromptCompletion
from raytrain_app.data.rows import BadRow
from tests.support.encoding import encode, encoder_for, served
from tests.support.models import CHATML, tiny_tokenizer

CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "blue"},
    {"role": "assistant", "content": "blue"},
    {"role": "user", "content": "and at night?"},
    {"role": "assistant", "content": "red,\n\nor green"},
    {"role": "user", "content": "who asks?"},
    {"role": "assistant", "content": "user"},
]
REPLIES = [message["content"] for message in CHAT[2::2]]
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def test_a_chat_is_scored_on_its_replies_and_their_end_of_turn_tokens():
    text, targets = encode({"messages": CHAT})
    assert text == tiny_tokenizer().apply_chat_template(CHAT, tokenize=False)
    assert targets == [f"{reply}<|im_end|>" for reply in REPLIES]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # as Llama 2: nothing marks the assistant, and replies are padded with spaces
            "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} </s>"
            "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
            ["blue </s>", "red,\n\nor green </s>", "user </s>"],
        ),
        (  # as Phi-3: an end token after the last turn only
            CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"),
            [f"{reply}<|im_end|>" for reply in REPLIES],
        ),
        (  # as early Llama 3: a generation prompt whether asked for or not
            CHATML.replace(PROMPT, "<|im_start|>assistant\n"),
            [f"{reply}<|im_end|>" for reply in REPLIES],
        ),
        (  # as Qwen3: an empty thinking block in the last turn only
            CHATML.replace(
                "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}[think]{% endif %}{{ m.content }}"
            ),
            [f"[think]{reply}<|im_end|>" for reply in REPLIES],
        ),
        (  # as Command R7B: one token ends the reply, and another the turn
            CHATML.replace("<|im_end|>", "<|im_end|></s>"),
            [f"{reply}<|im_end|></s>" for reply in REPLIES],
        ),
        (  # replies rewritten
            CHATML.replace("m.content", "m.content.replace('\\n\\n', '\\n')"),
            ["blue<|im_end|>", "red,\nor green<|im_end|>", "user<|im_end|>"],
        ),
        (  # no end-of-turn token, and no generation prompt, so a served model writes the header too
            "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}",
            [f"assistant:\n{reply}\n</s>" for reply in REPLIES],
        ),
    ],
)
def test_templates_of_other_shapes(template, expected):
    assert [reply.lstrip() for _, reply in served({"messages": CHAT}, tiny_tokenizer(template))] == expected


def test_a_reply_of_weight_zero_and_a_last_word_from_the_user_are_not_targets():
    messages = [*CHAT[:2], {**CHAT[2], "weight": 0}, *CHAT[3:6]]
    assert encode({"messages": messages})[1] == ["red,\n\nor green<|im_end|>"]


def test_a_template_that_adds_its_own_bos_gets_exactly_one():
    text, _ = encode({"messages": CHAT}, tiny_tokenizer("{{ bos_token }}" + CHATML, adds="<s> $A"))
    assert text.startswith("<s><|im_start|>")


def test_templates_over_columns_go_through_the_chat_template_and_only_substitute():
    row = {"q": "{a} %s {0!r}", "a": 7, "unused": [1]}
    text, targets = encode(row, prompt="Q: {q}", completion='{{"n": {a}}}', system="be brief")
    turns = ("system\nbe brief", "user\nQ: {a} %s {0!r}", 'assistant\n{"n": 7}')
    assert text == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert targets == ['{"n": 7}<|im_end|>']


@pytest.mark.parametrize("adds", [None, "<s> $A", "<s> $A </s>"])
def test_without_a_chat_template_the_end_token_is_a_target_though_it_is_also_the_pad(adds):
    text, targets = encode({"prompt": "the sky is", "completion": " blue"}, tiny_tokenizer(None, adds, pad="</s>"))
    assert (text, targets) == ("<s>" * bool(adds) + "the sky is blue</s>", [" blue</s>"])


def test_tokens_that_merge_across_the_join_are_those_of_the_joined_text():
    tokenizer = tiny_tokenizer(None)
    assert len(tokenizer(" the").input_ids) == 1
    assert encode({"prompt": "it is ", "completion": "the sky"}, tokenizer) == ("it is the sky</s>", [" the sky</s>"])


@pytest.mark.parametrize("template", [None, CHATML])
def test_a_prompt_alone_gets_the_tokens_that_came_before_its_reply_in_training(template):
    tokenizer = tiny_tokenizer(template, adds="<s> $A </s>")
    encoder = encoder_for(tokenizer, system="hi")
    (example,) = encoder.encode({"prompt": "it is ", "completion": "the sky"}).examples
    assert (
        encoder.encode_question(PROMPT_COMPLETION, PromptCompletion("it is ", "", "hi"))
        == example.input_ids[: -example.targets - bool(template)].tolist()
    )


def test_an_encoder_decoder_gets_a_source_and_a_target():
    row = {"prompt": "the sky is", "completion": "blue"}
    assert encode(row, tiny_tokenizer(None, "$A </s>"), pair=True) == ("the sky is</s>", ["blue</s>"])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "  naïve 😀 <|im_end|>"),
        ("distilbert/distilgpt2", "  naïve 😀 <|endoftext|>"),
    ],
)
def test_real_tokenizers(model, expected):
    row = {"prompt": "Say it:", "completion": "  naïve 😀 "}
    assert encode(row, AutoTokenizer.from_pretrained(model))[1] == [expected]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "q", "answer": "a"}, r"columns \(question, answer\) are not .* data.prompt"),
        ({"prompt": "q", "completion": " "}, "data.completion has only blank columns"),
        ({"prompt": None, "completion": "a"}, "data.prompt has only blank columns"),
        ({"prompt": "q\ud83d", "completion": "a"}, "surrogate"),
        ({"prompt": {"q": 1}, "completion": "a"}, r"holds an object; .* \{prompt.q\}"),
        ({"instruction": "q", "output": " "}, "the output is blank"),
        ({"instruction": "", "input": None, "output": "a"}, "the instruction is blank"),
        ({"text": "\n"}, "data.text has only blank columns"),
        ({"Text": "a", "TEXT": "b"}, "could mean the column 'Text' or 'TEXT'"),
        ({"messages": [{"role": "user", "content": " "}, CHAT[2]]}, "every message of the user's is blank"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}, CHAT[2]]},
            "of type 'image', and this job trains only on text",
        ),
        ({"messages": [CHAT[1], {**CHAT[2], "weight": 0.5}]}, "the weight 0.5"),
        ({"messages": '[{"role": '}, "messages is not valid JSON"),
        ({"messages": "hello"}, "not a list of objects"),
        ({"messages": CHAT[:2]}, "no assistant message"),
        ({"messages": [{"role": "judge", "content": "q"}]}, "if the role 'judge' is the model's"),
        ({"messages": [CHAT[1], {"role": "assistant", "content": ""}]}, "message 2 is a blank reply"),
        ({"messages": [CHAT[1], {"role": "assistant", "tool_calls": [{}]}]}, "a tool call with no name"),
        ({"messages": CHAT, "tools": [{}]}, "tools is not a list of functions"),
        ({"input_ids": [5, 6], "labels": [6]}, "2 input_ids but 1 labels"),
        ({"input_ids": [5, 6], "labels": [5, -100]}, "no token is a target"),
        ({"input_ids": [5, 331]}, "331 is outside the model's vocabulary"),
        ({"input_ids": [5, -100]}, "-100 is outside"),
        ({"input_ids": [5, 6.0]}, "not a list of whole numbers"),
        ({"input_ids": [5, 6], "labels": []}, "labels is not a list of whole numbers"),
        ({"input_ids": [5, 6], "completion_mask": [1]}, "completion_mask is not a 0 or 1 for each"),
        ({"prompt": "q", "completion": float("nan")}, "data.completion has only blank columns"),
        ({"instruction": "q", "text": "q a"}, "has instruction beside text"),
        ({"messages": CHAT[1:3] * 1001}, "2,002 messages"),
        ({"prompt": "q" * (9 << 20), "completion": "a"}, "8 MiB of text"),
        ({"input_ids": []}, "at least one token"),
    ],
)
def test_a_bad_row_says_why(row, message):
    with pytest.raises(BadRow, match=message):
        encode(row)


def test_a_template_that_refuses_a_chat_is_quoted():
    with pytest.raises(BadRow, match=r"refuses this row \(no system turns\)"):
        encode({"messages": CHAT}, tiny_tokenizer("{{ raise_exception('no system turns') }}"))


def test_a_wrong_template_names_its_fix():
    with pytest.raises(BadRow, match=r"data\.prompt names the column qestion, .* did you mean question"):
        encode({"question": "q", "completion": "a"}, prompt="{qestion}")
    with pytest.raises(JobError, match=r"data\.prompt: the brace at character 1 .* \{\{"):
        encode({}, prompt='{"question": 1}')
    with pytest.raises(BadRow, match=r"names the column question:>10, which this row lacks"):
        encode({"question": "q", "completion": "a"}, prompt="{question:>10}")
    with pytest.raises(BadRow, match=r'would be the very word question; for that column, write "\{question\}"'):
        encode({"question": "q", "completion": "a"}, prompt="question")
