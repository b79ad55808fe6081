"""Tool calls are targets and tool results never are, whatever form the template gives them."""

import json

import pytest

from raytrain_app.data.rows import BadRow, Struct, UnfitJob
from tests.support.encoding import encode
from tests.support.models import CHATML, tiny_tokenizer

FUNCTION = {"name": "sky", "description": "its colour", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]


def call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "sky", "arguments": arguments}}


def chat(*calls, **calling):
    return {
        "messages": [
            {"role": "user", "content": "sky?"},
            {"role": "assistant", "tool_calls": list(calls or [call({"at": "é", "hour": 9})]), **calling},
            {"role": "tool", "content": "RESULT"},
            {"role": "assistant", "content": "red"},
        ],
        "tools": TOOLS,
    }


def template(calls, ending="<|im_end|>", prompt="<|im_start|>assistant\n"):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
        f"{{% if m.tool_calls %}}{{% for c in m.tool_calls %}}{calls}{{% endfor %}}{ending}"
        f"{{% else %}}<|im_end|>{{% endif %}}{{{{ '\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


ARGUMENTS = '{"at": "é", "hour": 9}'
AS_JSON = "{{ c.function.name }}{{ c.function.arguments | tojson }}"
TAGGED = f'<tool_call>\n{{"name": "sky", "arguments": {ARGUMENTS}}}\n</tool_call>'
SHAPES = {
    "built in": ("chatml", f"{TAGGED}<|im_end|>"),
    "an object": (template(AS_JSON), f"sky{ARGUMENTS}<|im_end|>"),
    "joined text": (template("{{ 'sky' + c.function.arguments }}"), f"sky{ARGUMENTS}<|im_end|>"),
    "printed text": (template("sky{{ c.function.arguments }}"), f"sky{ARGUMENTS}<|im_end|>"),
    "one by one": (
        template("{% for k, v in c.function.arguments | dictsort %}[{{ k }}={{ v }}]{% endfor %}"),
        "[at=é][hour=9]<|im_end|>",
    ),
    "its own end token": (template(AS_JSON, ending="</s>"), f"sky{ARGUMENTS}</s>"),
    "an added token inside": (template(AS_JSON + "<pad>"), f"sky{ARGUMENTS}<pad><|im_end|>"),
    "content must be absent": (
        template(AS_JSON).replace("if m.tool_calls", "if m.content is not defined"),
        f"sky{ARGUMENTS}<|im_end|>",
    ),
    "a result needs its call": (
        "{% for m in messages if m.role == 'tool' and not messages[1].tool_calls %}{{ raise_exception('no call') }}"
        "{% endfor %}" + template(AS_JSON),
        f"sky{ARGUMENTS}<|im_end|>",
    ),
    "generation markers": (
        template("{% generation %}" + AS_JSON + "{% endgeneration %}"),
        f"sky{ARGUMENTS}<|im_end|>",
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_targets_are_the_call_and_the_reply(shape):
    source, expected = SHAPES[shape]
    text, targets = encode(chat(), chat_template=source)
    assert targets == [expected, "red<|im_end|>"]
    assert "RESULT" in text and "its colour" in text
    ends_with_the_call = {**chat(), "messages": chat()["messages"][:2]}
    assert encode(ends_with_the_call, chat_template=source)[1] == [expected]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_spelling_of_a_call_gives_the_same_tokens(shape):
    sharegpt = [
        {"from": "human", "value": "sky?"},
        {"from": "function_call", "value": f'{{"name": "sky", "arguments": {ARGUMENTS}}}'},
        {"from": "observation", "value": "RESULT"},
        {"from": "gpt", "value": "red"},
    ]
    from_parquet = Struct(id=None, function=Struct(name="sky", arguments=Struct(at="é", other=None, hour=9)))
    parquet = chat(from_parquet)
    parquet["messages"] = [Struct(message) for message in parquet["messages"]]
    rows = [
        chat(call('{"at":"\\u00e9",\n"hour":9}')),
        chat(content=None),
        chat(content=""),
        {"conversations": sharegpt, "tools": json.dumps([FUNCTION])},
        parquet,
    ]
    expected = encode(chat(), chat_template=SHAPES[shape][0])
    assert [encode(row, chat_template=SHAPES[shape][0]) for row in rows] == [expected] * len(rows)


def test_several_calls_and_the_words_before_them_are_one_target():
    row = chat(*[call(ARGUMENTS)] * 2, content="wait", reasoning_content="hm")
    assert encode(row, chat_template="chatml")[1][0] == f"<think>\nhm\n</think>\n\nwait\n{TAGGED}\n{TAGGED}<|im_end|>"


def test_a_call_of_weight_zero_is_not_a_target():
    text, targets = encode(chat(weight=0), chat_template="chatml")
    assert TAGGED in text and targets == ["red<|im_end|>"]


def test_arguments_that_are_not_json_are_a_bad_row():
    with pytest.raises(BadRow, match="the argument text of sky in message 2 is not valid JSON"):
        encode(chat(call('{"at": ')), chat_template="chatml")


THINKING = {"messages": [chat()["messages"][0], {"role": "assistant", "content": "<think>night</think>red"}]}


@pytest.mark.parametrize(
    ("source", "row", "lost"),
    [
        (CHATML, chat(), "sky in tools and tool call 1 in the tool_calls of message 2"),
        (template(AS_JSON).replace("{{ tools | tojson }}", ""), chat(), "sky in tools"),
        (template(AS_JSON).replace("in m.tool_calls", "in m.tool_calls[:1]"), chat(call({}), call({})), "tool call 2"),
        (template(AS_JSON).replace("in messages", "in messages if m.role != 'tool'"), chat(), r"message 3 \(tool\)"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), THINKING | {"system": "x"}, "system"),
        (CHATML.replace("m.content", "m.content.split('night')[-1]"), THINKING, "part of the content of message 2"),
    ],
)
def test_a_template_that_leaves_something_out_is_refused(source, row, lost):
    with pytest.raises(UnfitJob, match=f"leaves out .*{lost}.* set data.chat_template"):
        encode(row, tiny_tokenizer(source))
