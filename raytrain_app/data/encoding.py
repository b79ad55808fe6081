"""A row's content into tokens and labels."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import numpy as np

from raytrain_app.data.chat.choice import choose_template
from raytrain_app.data.chat.messages import Chat
from raytrain_app.data.chat.omissions import refuse_omissions, shape_of
from raytrain_app.data.chat.replies import Reply, find_replies
from raytrain_app.data.chat.template import ChatTemplate
from raytrain_app.data.examples import IGNORED, Example, Tokens
from raytrain_app.data.forms import ALPACA, PAIR, TEXT, Document, Forms, Pair, Tokenised
from raytrain_app.data.rows import BadRow, UnfitJob
from raytrain_app.data.vocabulary import Vocabulary
from raytrain_app.job.schema import DataSection


@dataclass(frozen=True)
class Encoded:
    form: str
    examples: list[Example]  # several where an encoder-decoder learns each reply of a chat
    closers: set[str] = field(default_factory=set)  # what ends its replies
    is_chat: bool = False


class RowEncoder:
    def __init__(self, data: DataSection, vocabulary: Vocabulary, today: date) -> None:
        self.data, self.vocabulary, self.forms = data, vocabulary, Forms(data)
        self.template: ChatTemplate | None = None
        self._whole_shapes: set[Hashable] = set()
        is_asked_for = data.chat_template or data.chat_template_args
        if is_asked_for or (vocabulary.tokenizer is not None and not vocabulary.encoder_decoder):
            source = choose_template(data, vocabulary.needed_tokenizer)
            self.template = ChatTemplate(source, vocabulary.tokenizer, today) if source else None

    def encode(self, columns: Mapping[str, Any]) -> Encoded:
        form, content = self.forms.read(columns)
        if isinstance(content, Pair) and self.template:
            turns = [{"role": "user", "content": content.prompt}, {"role": "assistant", "content": content.completion}]
            content = Chat(turns).with_system(content.system)
        if isinstance(content, Chat):
            encoded = self._from_chat(form, content)
        elif isinstance(content, Tokenised):
            encoded = Encoded(form, [self._from_tokens(content)])
        else:
            example = self._from_document(content) if isinstance(content, Document) else self._from_pair(form, content)
            encoded = Encoded(form, [example], {self.vocabulary.needed_tokenizer.eos_token})
        for example in encoded.examples:
            self.vocabulary.check(int(max(example.input_ids.max(), example.labels.max())))
            if not example.targets:
                raise BadRow("no token is a target; set some labels (a decoder's first is not scored) or remove it.")
        return encoded

    def encode_prompt(self, prompt: str, form: str = PAIR) -> list[int]:
        """A filled prompt as training would have put it before the reply."""
        is_chat = self.template is not None and form != TEXT
        if self.template and is_chat:
            chat = Chat([{"role": "user", "content": prompt}]).with_system(self.data.system)
            prompt = self.template.text(chat, as_prompt=True)
        elif form != TEXT:
            prompt = self._plain_prompt(form, Pair(prompt, "", self.data.system))
        if self.vocabulary.encoder_decoder:
            return self.vocabulary.tokens(prompt).tolist()
        # In training, a last space was part of the reply's first token.
        tokens = self.vocabulary.tokens(prompt.removesuffix(" "), add_special_tokens=not is_chat).tolist()
        return tokens[:-1] if not is_chat and tokens[-1:] == [self.vocabulary.needed_tokenizer.eos_token_id] else tokens

    def _from_tokens(self, row: Tokenised) -> Example:
        pair = self.vocabulary.encoder_decoder
        if row.labels is None and pair:
            raise BadRow("an encoder-decoder needs labels; give the source as input_ids and the target as labels.")
        tokens = self._checked_tokens("input_ids", row.input_ids)
        targets = tokens if row.labels is None else self._checked_tokens("labels", row.labels)
        if not pair and len(targets) != len(tokens):
            raise BadRow(
                f"{len(tokens)} input_ids but {len(targets)} labels; give one label per token, unshifted, "
                f"with {IGNORED} where there is no target."
            )
        kept = np.ones(len(tokens), bool)
        for name, mask in row.masks.items():
            if not isinstance(mask, list) or len(mask) != len(tokens) or any(flag not in (0, 1) for flag in mask):
                raise BadRow(f"{name} is not a 0 or 1 for each of the {len(tokens)} input_ids; mend or remove it.")
            if name == "attention_mask":  # padding is taken out
                kept = np.array(mask, bool)
            elif not pair:
                targets = np.where(mask, targets, np.int32(IGNORED))
        if not kept.any():
            raise BadRow("attention_mask is all zeros; remove the row.")
        return Example(tokens[kept], targets if pair else targets[kept], pair)

    def _checked_tokens(self, column: str, values: Any) -> Tokens:
        if not isinstance(values, list) or set(map(type, values)) != {int}:
            raise BadRow(f"{column} is not a list of whole numbers; give at least one token id.")
        if ids := set(values) - ({IGNORED} if column == "labels" else set()):
            self.vocabulary.check(min(ids), max(ids))
        return np.array(values, np.int32)

    def _from_chat(self, form: str, chat: Chat) -> Encoded:
        if self.template is None:
            raise UnfitJob("this row is a chat, and the model has no chat template; set data.chat_template: chatml.")
        if (shape := shape_of(chat)) not in self._whole_shapes:
            refuse_omissions(self.template, chat)
            self._whole_shapes.add(shape)
        text, replies = find_replies(self.template, chat)
        if self.vocabulary.encoder_decoder:
            pairs = [(text[: each.start], text[each.start : each.stop].removesuffix(each.closer)) for each in replies]
            return Encoded(form, [self._source_and_target(*pair) for pair in pairs], is_chat=True)
        last = chat.messages[chat.trained_turns[-1]]
        reference = last["content"]
        if "tool_calls" in last:
            reference = text[replies[-1].start : replies[-1].stop].removesuffix(replies[-1].closer)
        example = Example(*self._labelled(text, replies, add_special_tokens=False), reference=reference)
        end = self.template.tokenizer.eos_token
        closers = {end if end and reply.closer.endswith(end) else reply.closer.strip() for reply in replies}
        return Encoded(form, [example], closers - {""})

    def _from_pair(self, form: str, pair: Pair) -> Example:
        prompt = self._plain_prompt(form, pair)
        if self.vocabulary.encoder_decoder:
            return self._source_and_target(prompt, pair.completion)
        text = prompt + pair.completion  # tokenised as one, since tokens may merge across the join
        tokens, labels = self._labelled(text, [Reply(len(prompt), len(text), "")], add_special_tokens=True)
        tokens = self.vocabulary.ended(tokens)
        return Example(tokens, np.append(labels[: len(tokens) - 1], tokens[-1]), reference=pair.completion)

    def _from_document(self, document: Document) -> Example:
        if self.vocabulary.encoder_decoder:
            raise UnfitJob("an encoder-decoder can't learn from text alone; set data.prompt and data.completion.")
        tokens = self.vocabulary.ended(self.vocabulary.document_tokens(document.text))
        return Example(tokens, tokens)

    def _source_and_target(self, source: str, target: str) -> Example:
        labels = self.vocabulary.ended(self.vocabulary.tokens(target, is_target=True))
        return Example(self.vocabulary.tokens(source), labels, True, target)

    def _plain_prompt(self, form: str, pair: Pair) -> str:
        """With no chat template. Alpaca's rows, unlike a template, have nothing to mark where the reply begins."""
        is_framed = form == ALPACA and not self.vocabulary.encoder_decoder
        prompt = f"### Instruction:\n{pair.prompt}\n\n### Response:\n" if is_framed else pair.prompt
        return prompt if pair.system is None else f"{pair.system}\n\n{prompt}"

    def _labelled(self, text: str, replies: Sequence[Reply], add_special_tokens: bool) -> tuple[Tokens, Tokens]:
        """A token is a target if any of its characters lies in a reply."""
        tokens, starts, ends = self.vocabulary.located_tokens(text, add_special_tokens)
        labels = np.full_like(tokens, IGNORED)
        for reply in replies:
            # Some tokenizers trim spaces from offsets, which leaves a token of spaces empty, at its end.
            inside = (ends > reply.start) & ((starts < reply.stop) | (ends == reply.stop))
            labels[inside] = tokens[inside]
        return tokens, labels
