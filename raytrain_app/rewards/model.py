"""A reward model that raytrain trained, which scores a reply with the tokens that training would have given it."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from transformers import PreTrainedModel

from raytrain_app.data.chat.messages import GENERATED
from raytrain_app.data.chat.reading import read_chat
from raytrain_app.data.formats.forms import ALPACA, PROMPT_COMPLETION, TEXT, TOKENISED, Content, PromptCompletion
from raytrain_app.data.rows import Cells
from raytrain_app.data.tokenize.encoder import Lengths
from raytrain_app.model.load.source import ModelSource
from raytrain_app.model.load.whole import load_for_inference
from raytrain_app.model.transforms.tuning.method import TuningMethod
from raytrain_app.rewards import Group, GroupFunction, Returned, SampledReply, Task
from raytrain_app.rewards.tasks import TaskReader


@dataclass(frozen=True)
class RewardModelFunction:
    """Holds no weights, so that it can be sent to the process that scores."""

    source: ModelSource
    method: TuningMethod
    reader: TaskReader  # with the reward model's own templates and tokenizer
    max_length: int  # a longer text is cut

    def load(self) -> GroupFunction:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        is_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        model = load_for_inference(self.source, self.method, torch.bfloat16 if is_bf16 else torch.float32, device)
        return partial(self._call, model)

    @torch.no_grad()
    def _call(self, model: PreTrainedModel, group: Group) -> Returned:
        texts = [self._tokens(group.task, reply) for reply in group.replies]
        scores = {}
        for tokens in dict.fromkeys(texts):
            input_ids = torch.tensor([tokens], device=model.device)
            scores[tokens] = model(input_ids=input_ids, use_cache=False).logits[0, 0].item()
        return Returned([scores[tokens] for tokens in texts])

    def _tokens(self, task: Task, reply: SampledReply) -> tuple[int, ...]:
        encoder = self.reader.encoder
        encoded = encoder.encode_with_images(*self._content(task, reply), {})
        example = encoder.truncate(encoded.examples[0], encoded, Lengths(self.max_length, self.max_length))
        assert example
        return tuple(example.input_ids.tolist())

    def _content(self, task: Task, reply: SampledReply) -> tuple[str, Content]:
        """Builds the prompt from the reward model's own template and system prompt, where it has them."""
        if reply.dialogue:
            messages = [*reply.dialogue.prompt, *reply.dialogue.through_last_reply[:-1]]
            task = replace(task, prompt=messages, tools=reply.dialogue.tools)
        cells = Cells(task.columns)
        own = self.reader.prompt_forms(task.columns)
        forms = own or self.reader.encoder.forms
        if not isinstance(task.prompt, str):
            chat = read_chat("the prompt", task.prompt, task.tools, task.template_arguments, may_be_blank=True)
            chat = chat.until(len(chat.messages), reply.as_turn | {GENERATED: True})
            return "messages", forms.with_system(cells, chat)
        prompt = own.prompt.fill(task.columns, may_be_blank=True) if own else task.prompt
        system = forms.system_of(cells) or (None if own else task.system)
        is_verbatim = not own and task.form in (TEXT, TOKENISED)
        content = PromptCompletion(prompt, reply.after(prompt), system, task.template_arguments, is_verbatim)
        return ALPACA if task.form == ALPACA and not own else PROMPT_COMPLETION, content
