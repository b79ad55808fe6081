"""A row, in any of its forms, into an example."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from raytrain_app.data.chat import ChatTemplate, Message, checked_messages, is_trained, with_system
from raytrain_app.data.examples import IGNORED, Example, Tokens
from raytrain_app.data.rows import BadRow
from raytrain_app.data.templates import Template
from raytrain_app.job.errors import JobError
from raytrain_app.job.schema import DataSection


@dataclass(frozen=True)
class Vocabulary:
    """What the data needs to know of the model."""

    tokenizer: Any | None  # None where the model has none, which serves tokenised rows only
    size: int
    encoder_decoder: bool


class RowEncoder:
    def __init__(self, data: DataSection, vocabulary: Vocabulary, today: date) -> None:
        self.vocabulary = vocabulary
        self.prompt = Template("data.prompt", data.prompt or "{prompt}")
        self.stop_tokens: set[str] = set()  # what closed the replies seen so far
        self._completion = Template("data.completion", data.completion or "{completion}")
        self._templated = bool(data.prompt or data.completion)
        self._system = data.system
        tokenizer = vocabulary.tokenizer
        has_chat = tokenizer is not None and tokenizer.chat_template and not vocabulary.encoder_decoder
        self._chat = ChatTemplate(tokenizer, today) if has_chat else None

    def encode(self, columns: Mapping[str, Any]) -> Example:
        example = self._encode(columns)
        for tokens in (example.input_ids, example.labels):
            if (largest := tokens.max()) >= self.vocabulary.size:
                raise self._outside_vocabulary(largest)
        if not example.targets:
            raise BadRow("no token is a target; set some labels (a decoder's first is not scored) or remove the row.")
        return example

    def encode_prompt(self, prompt: str) -> list[int]:
        """A filled prompt as training would have put it before the reply."""
        if self.vocabulary.encoder_decoder:
            return self._tokenize(self._after_system(prompt)).input_ids
        messages = with_system([{"role": "user", "content": prompt}], self._system)
        text = self._chat.text(messages, as_prompt=True) if self._chat else self._after_system(prompt)
        # In training, a last space was part of the reply's first token.
        tokens = self._tokenize(text.removesuffix(" "), add_special_tokens=not self._chat).input_ids
        return tokens[:-1] if not self._chat and tokens[-1:] == [self._tokenizer.eos_token_id] else tokens

    def _encode(self, columns: Mapping[str, Any]) -> Example:
        if not self._templated:
            if columns.get("input_ids") is not None:
                return self._from_tokens(columns["input_ids"], columns.get("labels"))
            if columns.get("messages") is not None:
                if columns.get("tools"):
                    raise BadRow("tools are not supported; write them into the system message.")
                return self._from_messages(checked_messages(columns["messages"], self._system))
            if "prompt" not in columns or "completion" not in columns:
                raise BadRow(
                    f"the columns ({', '.join(list(columns)[:20])}) are not messages, input_ids, or prompt and "
                    'completion; name them with templates, such as data.prompt: "{question}" and '
                    'data.completion: "{answer}".'
                )
        prompt, completion = self.prompt.fill(columns), self._completion.fill(columns)
        if self._chat:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
            return self._from_messages(checked_messages(turns, self._system))
        return self._from_text(self._after_system(prompt), completion)

    def _from_tokens(self, input_ids: Any, labels: Any) -> Example:
        pair = self.vocabulary.encoder_decoder
        if labels is None and pair:
            raise BadRow("an encoder-decoder needs labels; give the source as input_ids and the target as labels.")
        tokens = self._checked_tokens("input_ids", input_ids)
        targets = tokens if labels is None else self._checked_tokens("labels", labels)
        if not pair and len(targets) != len(tokens):
            raise BadRow(
                f"{len(tokens)} input_ids but {len(targets)} labels; give one label per token, unshifted, "
                f"with {IGNORED} where there is no target."
            )
        return Example(tokens, targets, pair)

    def _checked_tokens(self, column: str, values: Any) -> Tokens:
        if not isinstance(values, list) or set(map(type, values)) != {int}:
            raise BadRow(f"{column} is not a list of whole numbers; give at least one token id.")
        for value in set(values) - ({IGNORED} if column == "labels" else set()):
            if not 0 <= value < self.vocabulary.size:
                raise self._outside_vocabulary(value)
        return np.array(values, np.int32)

    def _outside_vocabulary(self, token: int) -> BadRow:
        return BadRow(
            f"the token id {token} is outside the model's vocabulary (0 to {self.vocabulary.size - 1}); "
            "tokenise with the model's own tokenizer."
        )

    def _from_messages(self, messages: list[Message]) -> Example:
        if self._chat is None:
            raise BadRow(
                "messages need a decoder whose tokenizer has a chat template, and this model's has none; "
                "use an instruction-tuned model, or rows with a prompt and a completion."
            )
        chat = self._chat.render(messages)
        self.stop_tokens.add(chat.stop)
        tokens, labels = self._labelled(chat.text, chat.replies, add_special_tokens=False)
        return Example(tokens, labels, reference=[m["content"] for m in messages if is_trained(m)][-1])

    def _from_text(self, prompt: str, completion: str) -> Example:
        end = self._tokenizer.eos_token_id
        if end is None:
            raise JobError("model.path: the tokenizer has no end token; set eos_token in tokenizer_config.json.")
        self.stop_tokens.add(self._tokenizer.eos_token)
        if self.vocabulary.encoder_decoder:
            source = np.array(self._tokenize(prompt).input_ids, np.int32)
            target = np.array(self._tokenize(None, text_target=completion).input_ids, np.int32)
            return Example(source, _ended(target, end), True, completion)
        text = prompt + completion  # tokenised as one, since tokens may merge across the join
        tokens, labels = self._labelled(text, [range(len(prompt), len(text))], add_special_tokens=True)
        tokens = _ended(tokens, end)
        return Example(tokens, np.append(labels[: len(tokens) - 1], tokens[-1]), reference=completion)

    def _labelled(self, text: str, replies: Sequence[range], add_special_tokens: bool) -> tuple[Tokens, Tokens]:
        """A token is a target if any of its characters lies in a reply."""
        if not self._tokenizer.is_fast:
            raise JobError("model.path: the tokenizer can't tell where its tokens lie; give tokenised rows.")
        encoded = self._tokenize(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True)
        tokens = np.array(encoded.input_ids, np.int32)
        starts, ends = np.array(encoded.offset_mapping).reshape(-1, 2).T
        labels = np.full_like(tokens, IGNORED)
        for reply in replies:
            # Some tokenizers trim spaces from offsets, which leaves a token of spaces empty, at its end.
            inside = (ends > reply.start) & ((starts < reply.stop) | (ends == reply.stop))
            labels[inside] = tokens[inside]
        return tokens, labels

    def _tokenize(self, text: str | None, **options: Any) -> Any:
        try:
            (text or options.get("text_target", "")).encode()
        except UnicodeEncodeError:
            raise BadRow("the text holds half of a \\uXXXX surrogate pair; complete or remove it.") from None
        return self._tokenizer(text, verbose=False, **options)

    def _after_system(self, prompt: str) -> str:
        return prompt if self._system is None else f"{self._system}\n\n{prompt}"

    @property
    def _tokenizer(self) -> Any:
        if self.vocabulary.tokenizer is None:
            raise JobError("model.path: the model has no tokenizer files; add them, or give tokenised rows.")
        return self.vocabulary.tokenizer


def _ended(tokens: Tokens, end: int) -> Tokens:
    return tokens if tokens[-1:].tolist() == [end] else np.append(tokens, np.int32(end))
