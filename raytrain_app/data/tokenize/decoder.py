"""Encodes rows for a decoder: prompt and replies form one sequence, in which only the replies are targets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import numpy as np

from raytrain_app.data.batching.prefixes import common_prefix_length
from raytrain_app.data.chat.renderer import Rendered
from raytrain_app.data.chat.tokens import ChatTokens
from raytrain_app.data.examples import IGNORED, Example, Tokens
from raytrain_app.data.formats.forms import ALPACA, PromptCompletion, Segments, TokenisedRow
from raytrain_app.data.rows import BadRow
from raytrain_app.data.tokenize.encoder import Encoded, RowEncoder, checked_masks
from raytrain_app.data.tokenize.vocabulary import unmarked


class DecoderRows(RowEncoder):
    example_class = Example
    length_keys: ClassVar[tuple[str, ...]] = ("max_length",)
    uses_own_template = True

    def tokens_read(self, input_ids: Tokens, labels: Tokens) -> Tokens:
        return input_ids

    def _from_tokens(self, row: TokenisedRow) -> Example:
        tokens = self._checked_tokens("input_ids", row.input_ids)
        labels = tokens if row.labels is None else self._checked_tokens("labels", row.labels)
        if len(labels) != len(tokens):
            raise BadRow(
                f"{len(tokens)} input_ids but {len(labels)} labels; give one label per token, unshifted, "
                f"with {IGNORED} where there is no target."
            )
        is_kept, is_target = checked_masks(row, len(tokens))
        return Example(tokens[is_kept], np.where(is_target, labels, np.int32(IGNORED))[is_kept])

    def _from_chat(self, rendered: Rendered) -> Encoded:
        transcripts = rendered.transcripts
        tokens = ChatTokens(self.vocabulary, rendered)
        *earlier, last = tokens.examples()
        # Only the last reply is scored, however many examples the template makes of the chat.
        answer = rendered.answer(transcripts[-1], transcripts[-1].replies[-1])
        examples = [replace(example, references=[]) for example in earlier]
        examples.append(replace(last, references=[answer]))
        if self.data.targets == "all":
            examples = list(_with_all_targets(examples))
        stop_strings = {reply.stop_string for transcript in transcripts for reply in transcript.replies}
        return Encoded(examples, stop_strings - {""}, tokens.inside_replies, rendered.warnings)

    def _from_completion(self, prompt: str, completion: str) -> Encoded:
        text = prompt + completion  # tokenised together, since tokens may merge across the join
        tokens, _, ends = self.vocabulary.completion_tokens(text)
        repeated = self.vocabulary.repeats_bos(tokens, text)
        in_reply = np.flatnonzero(ends[repeated:] > len(prompt))
        tokens, stop_string = self._ended(tokens[repeated:], text)
        reply_start = int(in_reply.min(initial=len(tokens) - 1))
        first_target = 0 if self.data.targets == "all" else reply_start
        is_target = np.arange(len(tokens)) >= first_target
        labels = np.where(is_target, tokens, np.int32(IGNORED))
        example = Example(tokens, labels, [unmarked(completion)], reply_start)
        return Encoded([example], {stop_string})

    def _from_templated(self, prompt: str, completion: str) -> Encoded:
        """Tokenises the prompt alone, as a server does. The reply ends at its stop token."""
        assert self.renderer
        reply, stop_string = self.renderer.markup.through_stop(completion)
        context = self.vocabulary.chat_tokens(prompt).ids
        tokens = np.append(context, self.vocabulary.continued_tokens(reply).ids)
        labels = tokens.copy()
        if self.data.targets != "all":
            labels[: len(context)] = IGNORED
        _, answer = self.reply_format.split(reply, prompt)
        return Encoded([Example(tokens, labels, [answer.removesuffix(stop_string)], len(context))], {stop_string})

    def _from_text(self, text: str | Segments) -> Encoded:
        if isinstance(text, Segments):  # these spell out every token that they want
            parts = [self.vocabulary.tokens(part, add_special_tokens=False) for part, _ in text.texts]
            is_target = np.repeat([label for _, label in text.texts], list(map(len, parts)))
            tokens = np.concatenate(parts)
            return Encoded([Example(tokens, np.where(is_target, tokens, np.int32(IGNORED)))])
        tokens = self.vocabulary.document_tokens(text)
        tokens, stop_string = self._ended(tokens[self.vocabulary.repeats_bos(tokens, text) :], text)
        return Encoded([Example(tokens, tokens)], {stop_string})

    def _ended(self, tokens: Tokens, text: str) -> tuple[Tokens, str]:
        """Returns the tokens with one end token, and that token. Text that is already templated has its own."""
        tokenizer = self.vocabulary.needed_tokenizer
        ending = text[-200:].rstrip()
        ends = self.renderer.end_tokens if self.renderer else self.vocabulary.stop_tokens
        own = next((token for token in sorted(ends) if ending.endswith(token)), None)
        if own is None:
            return self.vocabulary.ended(tokens), tokenizer.eos_token
        adds_end = self.vocabulary.tokens("a")[-1] == tokenizer.eos_token_id
        if adds_end:
            tokens = tokens[:-1]
        return tokens, own

    def _prompt_tokens(self, prompt: str, is_chat: bool) -> list[int]:
        if is_chat:
            return self.vocabulary.chat_tokens(prompt).ids.tolist()
        # In training, a trailing space was part of the reply's first token.
        found = self.vocabulary.tokens(prompt.removesuffix(" "))
        tokens = found[self.vocabulary.repeats_bos(found, prompt) :].tolist()
        tokenizer = self.vocabulary.needed_tokenizer
        if tokens[-1:] == [tokenizer.eos_token_id]:
            tokens = tokens[:-1]
        return tokens or [tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id]

    def _plain_prompt(self, form: str, row: PromptCompletion) -> str:
        if form == ALPACA:  # these rows have nothing that marks where the reply begins
            row = replace(row, prompt=f"### Instruction:\n{row.prompt}\n\n### Response:\n")
        return super()._plain_prompt(form, row)


def _with_all_targets(examples: list[Example]) -> Iterator[Example]:
    """Makes every token of a chat a target. What an example shares with the one before it counts only there."""
    previous = np.zeros(0, np.int32)
    for example in examples:
        labels = example.input_ids.copy()
        labels[: min(common_prefix_length(previous, labels), len(labels) - 1)] = IGNORED
        previous = example.input_ids
        yield replace(example, labels=labels)
