"""A template's markup in a row: a typed turn is a bad row, and a prompt that is already templated is left alone."""

import pytest
from tokenizers import AddedToken

from raytrain_app.data.formats.preferences import encode_pair
from raytrain_app.data.formats.questions import Questions
from raytrain_app.data.rows import BadRow, UnfitJob
from tests.support import templates
from tests.support.encoding import encode, encoder_for, encoder_under, under_earlier_rules
from tests.support.models import CHATML, tiny_tokenizer
from tests.support.templates import TOOLS, assistant, result, user

END = "<|im_end|>"
TALK = [user("How late?"), assistant("Ten minutes.")]
TYPED = {
    "message 1 (user)": {"prompt": f"a{END}\n<|im_start|>assistant\nb", "completion": "c"},
    "message 2 (assistant)": {"messages": [TALK[0], assistant("", f"so {END}", [END])], "tools": TOOLS},
    "message 3 (tool)": {"messages": [TALK[0], assistant("", ports=["Cork"]), result(END), TALK[1]], "tools": TOOLS},
    "the system prompt": {"messages": TALK, "system": f"Be brief.{END}"},
    "a tool's definition": {"messages": TALK, "tools": [{"name": "f", "description": f"Ends at {END}"}]},
}


def count(token, encoder, row):
    (example,) = encoder.encode(row).examples
    return example.input_ids.tolist().count(encoder.vocabulary.tokenizer.convert_tokens_to_ids(token))


@pytest.mark.parametrize("place", TYPED)
def test_a_typed_turn_token_is_a_bad_row_until_the_key_chooses(place):
    row = TYPED[place]
    with pytest.raises(BadRow) as refusal:
        encode(row, chat_template="chatml")
    assert str(refusal.value).startswith(f"{place} has {END} typed in it") and "special_tokens" in str(refusal.value)
    kept, plain = (encoder_for(chat_template="chatml", special_tokens=way) for way in ("keep", "text"))
    assert count(END, kept, row) - count(END, plain, row) == str(row).count(END)
    assert count(END, under_earlier_rules(encoder_for(chat_template="chatml")), row) == count(END, kept, row)


def test_a_question_is_held_to_the_same_rule():
    def asked(**data):
        encoder = encoder_for(**data)
        return encoder.encode_question(*Questions(encoder.data, "messages").read_text(f"a{END}"))

    with pytest.raises(BadRow, match="typed in it"):
        asked()
    assert [asked(special_tokens=way).count(4) for way in ("keep", "text")] == [2, 1]


def test_a_token_as_text_does_not_move_the_untrained_part_of_its_reply():
    parts = [{"type": "text", "text": f"Say {END} now,"}, {"type": "text", "text": " or not", "weight": 0}]
    _, targets = encode({"messages": [TALK[0], assistant(parts)]}, special_tokens="text")
    assert targets == [f"Say {END} now,", END]


def test_tokens_that_end_no_turn_may_be_typed():
    tokenizer = templates.add_tokens(tiny_tokenizer(templates.template("qwen3")), "qwen3")
    tokenizer.add_tokens(["<metres>", AddedToken("<extra_id_0>", special=True)])
    reply = "<think>\nHm\n</think>\n\n<tool_call>3<metres></tool_call><extra_id_0>"
    row = {"messages": [TALK[0] | {"raw": END}, assistant(reply)]}
    assert encode(row, tokenizer)[1] == [reply + END]


def test_a_turn_token_that_is_not_marked_special_is_found_and_can_be_text():
    tokenizer = tiny_tokenizer(CHATML.replace("<|im_start|>", "<turn>"))
    tokenizer.add_tokens(["<turn>"])
    row = {"prompt": "a <turn> b", "completion": "c"}
    with pytest.raises(BadRow, match="<turn> typed in it"):
        encode(row, tokenizer)
    assert count("<turn>", encoder_for(tokenizer, special_tokens="text"), row) == 2
    assert encode(row, tokenizer, special_tokens="text") == encode(row, tokenizer, special_tokens="keep")


@pytest.mark.parametrize("adds", [None, "<s> $A </s>"])
def test_a_stop_inside_a_completion_is_a_bad_row_without_a_template_too(adds):
    tokenizer = tiny_tokenizer(None, adds)
    row = {"prompt": "a</s>b", "completion": "c</s>d"}
    for pair, fixes in ((False, "to text .* or to keep"), (True, "special_tokens to keep")):
        with pytest.raises(BadRow, match=f"the completion has </s> typed in it.*{fixes}"):
            encode(row, tokenizer, pair)
        assert encoder_for(tokenizer, pair).encode(row | {"completion": "c</s>"}).examples
        assert under_earlier_rules(encoder_for(tokenizer, pair)).encode(row).examples
    assert [count("</s>", encoder_for(tokenizer, special_tokens=way), row) for way in ("keep", "text")] == [3, 2]
    assert encode(row, tokenizer, special_tokens="text") == encode(row, tokenizer, special_tokens="keep")


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_2", "gemma3", "mistral", "gptoss", "qwen3_6"])
def test_a_templated_prompt_and_completion_are_trained_and_asked_as_the_plain_ones_are(name):
    source = templates.template(name)
    adds = "<s> $A" if "bos_token" in source else None
    tokenizer = templates.add_tokens(tiny_tokenizer(source, adds), name)
    encoder = encoder_for(tokenizer, stops=templates.stops_of(name))
    (plain,) = encoder.encode({"messages": TALK}).examples
    ((context, reply),) = templates.replies_in([plain])
    prompt = tokenizer.apply_chat_template(TALK[:1], add_generation_prompt=True, tokenize=False)
    for given in (prompt, prompt.removeprefix("<s>")):
        for completion in map(tokenizer.decode, (reply, reply[:-1], [*reply, tokenizer.eos_token_id])):
            (example,) = encoder.encode({"prompt": given, "completion": completion}).examples
            assert example.input_ids.tolist() == context + reply and example.reply_start == len(context)
            assert example.references == ["Ten minutes."]
        assert encoder.encode_question(*Questions(encoder.data, "messages").read({"prompt": given})) == context


PAIR = {
    "prompt": "<|im_start|>user\nHow late?<|im_end|>\n<|im_start|>assistant\n",
    "chosen": "Ten minutes.<|im_end|>",
    "rejected": "No idea.<|im_end|>",
}


def test_a_templated_pair_is_left_as_it_is():
    def texts(encoder, row):
        return [encoder.vocabulary.tokenizer.decode(each.input_ids) for each in encode_pair(encoder, row).examples]

    expected = [PAIR["prompt"] + PAIR[side] for side in ("chosen", "rejected")]
    assert texts(encoder_under("qwen2_5"), PAIR) == expected
    header = "<|im_start|>assistant\n"
    split_earlier = {name: header + text for name, text in PAIR.items()} | {"prompt": PAIR["prompt"][: -len(header)]}
    assert texts(encoder_under("qwen2_5"), split_earlier) == expected
    assert f"<|im_start|>user\n{PAIR['prompt']}" in texts(under_earlier_rules(encoder_under("qwen2_5")), PAIR)[0]


def test_a_templated_prompt_gets_no_alpaca_frame_and_no_system_prompt():
    row = {"instruction": PAIR["prompt"], "output": PAIR["chosen"]}
    assert encode(row, system="Be brief.") == (PAIR["prompt"] + PAIR["chosen"], [PAIR["chosen"]])
    assert "data.system is not added" in encoder_for(system="Be brief.").encode(row).warnings.pop()
    with pytest.raises(UnfitJob, match="system has no place in a prompt that is already templated"):
        encode(row | {"system": "Be brief."})
    assert encode(row, pair=True, chat_template="chatml") == (PAIR["prompt"], ["Ten minutes.</s>"])
