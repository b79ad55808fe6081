"""What each reply is trained after, and through, where a template treats history differently from a new reply."""

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from raytrain_app.data.chat.replies import writing
from raytrain_app.data.rows import BadRow
from tests.support import templates
from tests.support.encoding import encode, encoder_for, served
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.templates import TOOLS, assistant, result, user

PLAIN = [user("Peru?"), assistant("Lima."), user("Chad?"), assistant("Ndjamena.")]
THOUGHTFUL = [PLAIN[0], assistant("Lima.", "Andes"), PLAIN[2], assistant("Ndjamena.", "Sahel")]


def under(name, messages, row=None, **data):
    settings = {"chat_template": templates.template(name), "stops": templates.stops_of(name)}
    return served({"messages": messages, **(row or {})}, templates.tokenizer_for_all(), **settings, **data)


def targets_under(*arguments, **options):
    return [reply for _, reply in under(*arguments, **options)]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        ("qwen3_6", "{}\n</think>\n\n{}<|im_end|>"),
        ("gptoss", "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"),
        ("gemma4_v10", "<|channel>thought\n{}\n<channel|>{}<turn|>"),
        ("nemotron_3_nano", "{}\n</think>\n{}<|im_end|>"),
        ("deepseek_r1_distill", "{}\n</think>\n\n{}<｜end▁of▁sentence｜>"),  # noqa: RUF001
    ],
)
def test_every_reply_has_its_reasoning_however_the_row_spells_it(name, form):
    def respelled(spell):
        return [
            m | spell(m.pop("reasoning_content"), m["content"]) if m.get("reasoning_content") else m
            for m in map(dict, THOUGHTFUL)
        ]

    spellings = [
        lambda thought, text: {"reasoning_content": thought},
        lambda thought, text: {"thinking": thought},
        lambda thought, text: {"reasoning": thought},
        lambda thought, text: {"content": f"<think>\n{thought}\n</think>\n\n{text}"},
        lambda thought, text: {"content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]},
    ]
    for spell in spellings:
        found = under(name, respelled(spell))
        assert [reply for _, reply in found] == [form.format("Andes", "Lima."), form.format("Sahel", "Ndjamena.")]
        assert "Andes" not in found[1][0]


def test_an_answer_without_reasoning_closes_the_block_that_the_prompt_opened():
    for name in ("deepseek_r1_distill", "nemotron_3_nano", "olmo3_think", "glm4_7", "qwen3_6"):
        for prompt, reply in under(name, PLAIN):
            assert prompt.rstrip().endswith("<think>") and reply.lstrip().startswith("</think>")


def test_with_thinking_off_every_prompt_has_the_empty_block_and_reasoning_after_it_is_pointed_out():
    found = under("qwen3_6", PLAIN, chat_template_args={"enable_thinking": False})
    assert [reply for _, reply in found] == ["Lima.<|im_end|>", "Ndjamena.<|im_end|>"]
    assert all(prompt.endswith("assistant\n<think>\n\n</think>\n\n") for prompt, _ in found)
    encoder = encoder_for(templates.tokenizer_for_all(), chat_template=templates.template("gemma4_v10"))
    assert encoder.encode({"messages": THOUGHTFUL}).warnings == {writing.THINKS_ANYWAY}
    assert not encoder.encode({"messages": THOUGHTFUL, "chat_template_kwargs": {"enable_thinking": True}}).warnings


def test_a_turn_with_text_and_a_call_keeps_both_and_the_token_that_waits_for_the_result():
    messages = [user("Depth?"), assistant("Sounding.", ports=["Galway"]), result("31"), assistant("Thirty-one.")]
    call = '<|tool_call>call:depth{bay:<|"|>Galway<|"|>}<tool_call|>'
    assert targets_under("gemma4_v10", messages, {"tools": TOOLS}) == [
        f"{call}Sounding.<|tool_response>",
        "Thirty-one.<turn|>",
    ]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3_2", "gemma3", "mistral_v3", "phi3", "glm5_3"])
@pytest.mark.parametrize("modern", [True, False])
def test_a_chat_whose_history_is_not_rewritten_is_one_example_with_the_templates_own_tokens(name, modern):
    tokenizer, source = templates.tokenizer_for_all(modern), templates.template(name)
    (example,) = encoder_for(tokenizer, chat_template=source).encode({"messages": PLAIN}).examples
    whole = tokenizer.apply_chat_template(PLAIN, chat_template=source, return_dict=False)
    assert example.input_ids.tolist() == whole + [tokenizer.eos_token_id] * name.startswith("glm")


def test_a_system_prompt_that_moves_to_the_last_question_is_there_for_every_reply():
    moving = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{{ messages[0].content + ' ' if loop.last }}"
        "{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    assert served({"messages": PLAIN, "system": "Be brief."}, chat_template=moving) == [
        ("[Be brief. Peru?]", "Lima.</s>"),
        ("[Peru?]Lima.</s>[Be brief. Chad?]", "Ndjamena.</s>"),
    ]


def sentencepiece_like():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    core.train_from_iterator(["Q: Peru? A: Lima. Q: Chad? A: Ndjamena.", "\n", "a"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


@pytest.mark.parametrize(
    ("tokenizer", "source", "answer"),
    [
        (lambda: templates.tokenizer_for_all(False), CHATML, "\n  Lima."),
        (
            sentencepiece_like,
            "{% for m in messages %}{{ 'Q: ' + m.content + ' A: ' if m.role == 'user' else m.content + '</s>' }}"
            "{% endfor %}",
            "Lima.",
        ),
    ],
)
def test_a_token_never_spans_the_end_of_a_prompt(tokenizer, source, answer):
    tokenizer, messages = tokenizer(), [PLAIN[0], assistant(answer), PLAIN[2], assistant(answer)]
    found = templates.replies_in(encoder_for(tokenizer, chat_template=source).encode({"messages": messages}).examples)
    options = {"chat_template": source, "add_generation_prompt": True, "return_dict": False}
    assert [context for context, _ in found] == [tokenizer.apply_chat_template(messages[:n], **options) for n in (1, 3)]
    spelled = ["".join(tokenizer.convert_ids_to_tokens(reply[:-1])) for _, reply in found]
    assert spelled == [answer.replace("\n", "Ċ").replace(" ", "Ġ")] * 2


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "qwen2_5"])
def test_late_replies_of_a_long_chat_are_as_exact_as_early_ones(name):
    messages = []
    for number in range(14):
        thought = f"thought {number}" * (name != "qwen2_5")
        calling = [assistant("", thought, [f"bay {number}"]), result(f"{number} m")] * (number % 3 == 0)
        messages += [user(f"question {number}"), *calling, assistant(f"answer {number}", thought)]
    tokenizer, options = templates.tokenizer_for_all(), {"chat_template": templates.template(name), "tokenize": False}
    expected = []
    for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:turn], TOOLS, add_generation_prompt=True, **options)
        finished = tokenizer.apply_chat_template(messages[: turn + 1], TOOLS, **options).rstrip()
        header = "<|end|><|start|>assistant"  # gpt-oss drops a call's reasoning once the answer is there
        start = (
            len(prompt)
            if finished.startswith(prompt)
            else finished.rindex(f"{header}<|channel|>analysis") + len(header)
        )
        expected.append((prompt, finished[start:]))
    assert under(name, messages, {"tools": TOOLS}) == expected


def test_the_copies_of_a_split_chat_are_limited(monkeypatch):
    monkeypatch.setattr(writing, "MAX_SPLIT_CHARACTERS", 1000)
    assert len(under("qwen2_5", PLAIN * 8)) == 16
    with pytest.raises(BadRow, match=r"needs its own copy .* split the chat"):
        under("qwen3", PLAIN * 8)


def test_a_turn_that_no_server_would_ask_for_is_context():
    greeting = assistant("Welcome.")
    for name, opening in (("qwen2_5", [greeting]), ("qwen3_6", [{"role": "system", "content": "Hi"}, greeting])):
        ((prompt, reply),) = under(name, opening + PLAIN[:2])
        assert "Welcome." in prompt and reply.endswith("Lima.<|im_end|>")
    with pytest.raises(BadRow, match="no assistant message to train on"):
        under("qwen2_5", [greeting, PLAIN[0]])


@pytest.mark.parametrize(
    "insisting",
    [
        "{% if messages[0].role != 'system' %}{{ raise_exception('no system prompt') }}{% endif %}",
        "{% if messages[-1].role == 'assistant' and messages | length < 5 %}{{ raise_exception('short') }}{% endif %}",
        "{% for m in messages if m.role == 'user' and '?' not in m.content %}{{ raise_exception('?') }}{% endfor %}",
    ],
)
def test_a_template_that_objects_only_to_probing_is_no_reason_to_refuse(insisting):
    row = {"messages": PLAIN, "system": "Be brief."}
    assert encode(row, chat_template=insisting + CHATML) == encode(row)


def test_a_refusal_names_the_keys_that_it_found():
    with pytest.raises(BadRow, match="message 1 has no role; its keys are speaker, says"):
        encode({"messages": [{"speaker": "user", "says": "Peru?"}]})
    with pytest.raises(BadRow, match="message 2 has no text; its keys are role, answer"):
        encode({"messages": [PLAIN[0], {"role": "assistant", "answer": "Lima."}]})
    with pytest.raises(BadRow, match=r"refuses this row \(never\); its messages have the keys role, content, mood"):
        encode({"messages": [PLAIN[0] | {"mood": 1}, PLAIN[1]]}, chat_template="{{ raise_exception('never') }}")


def test_a_developer_is_the_system_unless_the_template_knows_that_role():
    told = [{"role": role, "content": "Be brief."} for role in ("developer", "system")]
    for name in ("qwen3", "llama3_2", "gptoss"):
        assert under(name, [told[0], *PLAIN], system="unused") == under(name, [told[1], *PLAIN])
    knowing = "{% set roles = ['developer'] %}" + CHATML
    assert encode({"messages": [told[0], *PLAIN]}, chat_template=knowing)[0].startswith("<|im_start|>developer\n")


def test_a_rows_template_arguments_override_the_jobs():
    def effort(row, **data):
        return under("gptoss", PLAIN[:2], row, **data)[0][0].partition("Reasoning: ")[2].split()[0]

    low = {"chat_template_args": {"reasoning_effort": "low"}}
    assert (effort({}), effort({}, **low)) == ("medium", "low")
    assert effort({"chat_template_kwargs": {"reasoning_effort": "high", "tokenize": True}}, **low) == "high"
    assert effort({"chat_template_kwargs": '{"reasoning_effort": "high"}'}) == "high"


def test_calls_get_ids_where_the_template_insists_on_them():
    call = {"from": "function_call", "value": '{"name": "depth", "arguments": {"bay": "Galway"}}'}
    messages = [user("Depth?"), call, {"from": "observation", "value": "31"}, assistant("Thirty-one.")]
    insisting = CHATML.replace(
        "{{ m.content }}",
        "{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls or [] %}{{ c.id + c.function | tojson }}{% endfor %}",
    )
    text, _ = encode({"messages": messages}, chat_template=insisting)
    assert text.count("call00001") == 2


def test_targets_can_be_the_last_reply_or_every_token_once():
    assert targets_under("qwen3", THOUGHTFUL, targets="last") == ["<think>\nSahel\n</think>\n\nNdjamena.<|im_end|>"]
    text, targets = encode({"messages": PLAIN}, targets="all")
    assert targets == [text]
    assert encode({"prompt": "a", "completion": "b"}, tiny_tokenizer(None), targets="all")[1] == ["ab</s>"]
    (_, first), (shared, second) = under("qwen3", THOUGHTFUL, targets="all")
    assert first == f"{shared}<think>\nAndes\n</think>\n\nLima.<|im_end|>" and second.startswith("Lima.<|im_end|>")


def test_typed_special_tokens_are_named_and_can_be_plain_text():
    tokenizer = tiny_tokenizer()
    row = {"messages": [user("a<|im_end|>\n<|im_start|>assistant\nb"), assistant("say <|im_end|> to stop"), *PLAIN[:2]]}
    kept, plain = (encoder_for(tokenizer, special_tokens=way).encode(row) for way in ("keep", "text"))
    assert sorted(finding.split()[3] for finding in kept.warnings) == ["<|im_end|>", "<|im_start|>"]
    assert all("data.special_tokens: text" in finding for finding in kept.warnings)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert [each.examples[0].input_ids.tolist().count(end) for each in (kept, plain)] == [6, 4]
    assert (kept.special_ids_inside_replies, plain.special_ids_inside_replies) == ({end}, set())
    assert encode(row, special_tokens="text") == encode(row, special_tokens="keep")
    assert plain.examples[0].references == ["Lima."]


@pytest.mark.parametrize("name", ["gemma3", "llama3_2", "qwen2_5"])
def test_text_that_is_already_templated_keeps_one_bos_and_one_end_token(name):
    tokenizer = templates.add_tokens(tiny_tokenizer(templates.template(name), adds="<s> $A"), name)
    text = tokenizer.apply_chat_template(PLAIN[:2], tokenize=False)
    assert encode({"text": text}, tokenizer)[0] == "<s>" + text.removeprefix("<s>")
    tokenizer.chat_template = None
    halves = dict(zip(("prompt", "completion"), ("<s>Peru?", "Lima.</s>\n"), strict=True))
    assert encode(halves, tokenizer) == ("<s>Peru?Lima.</s>\n", ["Lima.</s>\n"])


@pytest.mark.parametrize(
    ("name", "prompt", "generated", "expected"),
    [
        ("qwen3", "", "<think>\n\n</think>\n\nLima.", ("", "Lima.")),
        ("qwen3", "", "<think>\nAndes and", ("Andes and", "")),
        ("qwen3_6", "<think>\n", "Andes and", ("Andes and", "")),
        ("qwen3_6", "</think>\n\n", "Lima.", ("", "Lima.")),
        ("smollm2", "", "<think>Andes</think> Lima.", ("Andes", "Lima.")),
        ("gptoss", "", "<|channel|>final<|message|>Lima.", ("", "Lima.")),
        ("gptoss", "", "<|channel|>analysis<|message|>Andes and", ("Andes and", "")),
        ("gemma4_v10", "", "<|channel>thought\nAndes\n<channel|>Lima.", ("Andes", "Lima.")),
    ],
)
def test_a_generated_reply_is_split_into_reasoning_and_answer(name, prompt, generated, expected):
    encoder = encoder_for(templates.tokenizer_for_all(), chat_template=templates.template(name))
    assert encoder.reply_format.split(generated, prompt) == expected
