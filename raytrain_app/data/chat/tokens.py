"""Tokenises a chat's transcripts, so that each reply follows the very tokens that a server would send."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from raytrain_app.data.chat.renderer import Rendered
from raytrain_app.data.chat.replies.reply_format import common_length
from raytrain_app.data.chat.replies.writing import Reply, Transcript
from raytrain_app.data.examples import IGNORED, Example, Tokens
from raytrain_app.data.tokenize.vocabulary import Located, Vocabulary

_TAIL = 6  # tokens

OTHER_TOKENS = (
    "a prompt whose last characters the tokenizer groups differently once a reply follows; the text is the same, "
    "and a template whose generation prompt ends in a special token or a single newline avoids this"
)


@dataclass
class ChatTokens:
    """Tokenises the transcripts of one chat."""

    vocabulary: Vocabulary
    rendered: Rendered
    inside_replies: set[int] = field(default_factory=set)  # added tokens that a reply has before its last token

    def examples(self) -> list[Example]:
        """Returns the examples in the order of their last replies. Only the replies are targets."""
        transcripts = self.rendered.transcripts
        examples: list[tuple[int, Example]] = []
        for transcript, tokens in self._tokenised(transcripts):
            joined = []
            apart = []
            for reply in transcript.replies:
                own = self._apart(transcript.text, tokens, reply, is_split=len(transcripts) > 1)
                if own is None:
                    joined.append(reply)
                elif reply is transcript.replies[-1]:  # no later reply depends on the joint tokens
                    joined.append(reply)
                    tokens = own
                else:
                    apart.append((reply.turn, self._labelled(transcript, own, [reply])))
            examples += [*apart, (joined[-1].turn, self._labelled(transcript, tokens, joined))]
        return [example for _, example in sorted(examples, key=lambda item: item[0])]

    def _tokenised(self, transcripts: Sequence[Transcript]) -> Iterator[tuple[Transcript, Located]]:
        """Tokenises each transcript from where it leaves the previous one, or a long chat would take minutes."""
        previous = ""
        tokens = Located.empty()
        for transcript in transcripts:
            kept, start = self._last_added_token(tokens, common_length(previous, transcript.text))
            tokens = tokens.first(kept).then(self.vocabulary.chat_tokens(transcript.text[start:]), start)
            previous = transcript.text
            yield transcript, tokens

    def _apart(self, text: str, tokens: Located, reply: Reply, is_split: bool) -> Located | None:
        """Tokenises a reply apart from its prompt. Returns None if tokenising them together gives the same prompt."""
        first = int(tokens.ends.searchsorted(reply.start, "right"))
        if first > _TAIL:  # the reply can affect only the prompt's last tokens, which are the same in most prompts
            tail = self.vocabulary.tail_tokens(text[tokens.ends[first - _TAIL - 1] : reply.start])
            if self._may_stay_joint(tokens.ids[first - _TAIL : first], tail.ids, is_split):
                return None
        kept, start = self._last_added_token(tokens, reply.start)
        end_of_prompt = self.vocabulary.chat_tokens(text[start : reply.start])
        if self._may_stay_joint(tokens.ids[kept:first], end_of_prompt.ids, is_split):
            return None
        generated = self.vocabulary.continued_tokens(text[reply.start : reply.stop])
        return tokens.first(kept).then(end_of_prompt, start).then(generated, reply.start)

    def _may_stay_joint(self, joint: Tokens, alone: Tokens, is_split: bool) -> bool:
        """Compares the end of a prompt as it is tokenised before its reply, and alone."""
        if joint.tobytes() == alone.tobytes():
            return True
        if is_split or self.vocabulary.spelled(joint) != self.vocabulary.spelled(alone):
            return False
        if joint[-1] != alone[-1]:
            self.rendered.warnings.add(OTHER_TOKENS)
        return True  # a chat that is one example keeps the tokens that `apply_chat_template` gives it

    def _last_added_token(self, tokens: Located, limit: int) -> tuple[int, int]:
        """Returns the index and offset of the last added token within `limit` characters, or zeros.

        A tokenizer splits a text at added tokens first, so nothing before one affects the tokens from there on.
        """
        index = int(tokens.ends.searchsorted(limit, "right")) - 1
        added = self.vocabulary.added_ids
        while index > 0 and tokens.ids[index] not in added:
            index -= 1
        return (index, int(tokens.starts[index])) if index > 0 else (0, 0)

    def _labelled(self, transcript: Transcript, tokens: Located, replies: Sequence[Reply]) -> Example:
        labels = np.full_like(tokens.ids, IGNORED)
        starts = []
        for reply in replies:
            targets = tokens.within(reply.start, reply.stop)
            starts.append((reply, targets.start))
            labels[targets] = tokens.ids[targets]
            self.inside_replies |= self.vocabulary.added_ids.intersection(tokens.ids[targets][:-1].tolist())
            for start, stop in reply.masked:
                labels[(tokens.ends > start) & (tokens.ends <= stop)] = IGNORED
        return Example(tokens.ids, labels, reply_start=targets.start, calls=self.rendered.calls(transcript, starts))
