"""Under every template that TRL ships, each reply is trained after serving's prompt, and through a stop token.

The reference is `apply_chat_template` on the earlier messages, and a list of each family's stop tokens.
Run this file with `pytest -s` to see the counts.
"""

import json
from collections import Counter
from datetime import date

import pytest

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.rows import BadRow
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.vocabulary import Vocabulary
from tests.support import templates
from tests.support.templates import TOOLS, assistant, result, user

SYSTEM = {"role": "system", "content": "Answer tersely."}
TWO_TURNS = [user("Capital of Peru?"), assistant("Lima."), user("And Chad?"), assistant("Ndjamena.")]
ASKING = user("How deep are the bays?")
CHATS = {
    "plain": TWO_TURNS[:2],
    "multi-turn": [*TWO_TURNS, user("And Fiji?"), assistant("Suva.")],
    "system prompt": [SYSTEM, *TWO_TURNS],
    "reasoning": [TWO_TURNS[0], assistant("Lima.", "Andes coast"), TWO_TURNS[2], assistant("Ndjamena.", "Sahel lake")],
    "one call": [ASKING, assistant("", ports=["Galway"]), result("31 fathoms"), assistant("Thirty-one.")],
    "parallel calls": [
        *(ASKING, assistant("Sounding.", ports=["Galway", "Bantry"]), result("31 fathoms"), result("47 fathoms", 2)),
        *(assistant("Thirty-one and more."), *TWO_TURNS[:2]),
    ],
    "reasoning and a call": [
        *(ASKING, assistant("", "Need the tool", ["Galway"]), result("31 fathoms")),
        *(assistant("Thirty-one.", "Read it off"), TWO_TURNS[0], assistant("Lima.", "Andes coast")),
    ],
}


def texts_of(message):
    ports = [call["function"]["arguments"]["bay"] for call in message.get("tool_calls", ())]
    return [text for text in (message.get("reasoning_content"), message["content"], *ports) if text]


def as_a_server_passes(message, way):
    """Servers give some templates a call's arguments as JSON text, and others the content as parts."""
    if way == "parts":
        return message | {"content": [{"type": "text", "text": message["content"]}]}
    if way == "as given" or "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls} | ({"content": message["content"] or None} if way == "no content" else {})


def rendered(tokenizer, source, messages, tools, **options):
    """The fullest rendering among those ways, or None if the template raises for all."""
    texts = []
    for way in ("as given", "text arguments", "no content", "parts"):
        try:
            given = [as_a_server_passes(message, way) for message in messages]
            texts.append(tokenizer.apply_chat_template(given, tools, chat_template=source, tokenize=False, **options))
        except Exception:
            continue
    wanted = [text for message in messages for text in texts_of(message)]
    return max(texts, key=lambda text: sum(part in text for part in wanted), default=None)


def written_inline(message):
    if "reasoning_content" not in message:
        return message
    content = f"<think>\n{message['reasoning_content']}\n</think>\n\n{message['content']}".rstrip()
    return {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": content}


def as_served(tokenizer, source, messages):
    """A server knows nothing of reasoning under a template that doesn't, so it stays in the replies' content."""
    views = (
        rendered(tokenizer, source, CHATS[kind][:2], TOOLS) or "" for kind in ("reasoning", "reasoning and a call")
    )
    has_a_place = "think>" in source or any("Andes coast" in view or "Need the tool" in view for view in views)
    return messages if has_a_place else list(map(written_inline, messages))


def verdict(encoder, source, stops, messages, exact):
    tokenizer = encoder.vocabulary.tokenizer
    history = (
        as_served(tokenizer, source, messages) if any("reasoning_content" in each for each in messages) else messages
    )
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        encoded = encoder.encode({"messages": messages, "tools": tools})
    except BadRow as error:
        if "refuses this row" in str(error):
            renders = rendered(tokenizer, source, history, tools) is not None
            return f"wrong: {error}" if renders else "the template raises"
        # The refusal is true if something is in no rendering, even as the last message or in the next prompt.
        views = [rendered(tokenizer, source, history[: turn + 1], tools) for turn in turns]
        views += [rendered(tokenizer, source, history[:turn], tools, add_generation_prompt=True) for turn in turns]
        wanted = [text for message in messages for text in texts_of(message)] + ["Sounds a bay."] * bool(tools)
        is_lost = any(not any(text in view for view in views if view) for text in wanted)
        return "the template drops a part" if is_lost and "leaves out" in str(error) else f"wrong: {error}"
    found = [
        (context, targets, tokenizer.decode(targets)) for context, targets in templates.replies_in(encoded.examples)
    ]
    if len(found) != len(turns):
        return f"wrong: {len(found)} replies"
    for turn in turns:
        prompt = rendered(tokenizer, source, history[:turn], tools, add_generation_prompt=True)
        tokens = tokenizer(prompt, add_special_tokens=False).input_ids
        after = [each for each in found if (each[0] == tokens if exact else tokenizer.decode(each[0]) == prompt)]
        if len(after) != 1:
            return f"wrong: no reply follows the prompt of message {turn + 1}"
        ((_, targets, text),) = after
        own = texts_of(messages[turn])
        others = [part for message in messages for part in texts_of(message) if part not in own]
        if any(text.count(part) != 1 for part in own) or any(part in text for part in others):
            return f"wrong: the targets are {text!r}"
        if [token in stops for token in tokenizer.convert_ids_to_tokens(targets)] != [0] * (len(targets) - 1) + [1]:
            return f"wrong: {text!r} does not stop at its end"
        if encoder.reply_format.split(text, prompt)[1] != messages[turn]["content"] and len(own) < 3 and not tools:
            return f"wrong: {text!r} is scored as {encoder.reply_format.split(text, prompt)}"
    return "right" if encoded.stop_strings <= stops else f"wrong: the stop tokens would be {encoded.stop_strings}"


@pytest.mark.slow
@pytest.mark.parametrize("base_lists_its_stops", [True, False])
def test_no_reply_is_wrong(base_lists_its_stops):
    """With SmolLM2's own rule for line breaks, the context is compared as text, and otherwise as tokens."""
    tokenizer, counts, wrong = templates.tokenizer_for_all(modern=base_lists_its_stops), Counter(), []
    for name in templates.names():
        source, stops = templates.template(name), templates.stops_of(name)
        listed = tokenizer.convert_tokens_to_ids(stops) if base_lists_its_stops else []
        vocabulary = Vocabulary(tokenizer, len(tokenizer), tuple(listed))
        encoder = DecoderRows(DataSection(train="-", chat_template=source), vocabulary, date.today())
        # Phi-4 mini writes the EOS token after its own stop token, and only the base's list tells them apart.
        stops = {tokenizer.eos_token, *(stops if listed or not name.startswith("phi4_mini") else ())}
        for kind, messages in CHATS.items():
            found = verdict(encoder, source, stops, messages, exact=base_lists_its_stops)
            counts[found.partition(":")[0]] += 1
            wrong += [f"{name}, {kind}: {found}"] * found.startswith("wrong")
    print(f"\n{len(templates.names())} templates: {dict(counts)}")
    assert wrong == [], "\n".join(wrong)
    assert counts["right"] > 0.75 * counts.total() > 500
