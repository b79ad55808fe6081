"""Each objective written out from its paper, on plain transformers. It imports nothing of raytrain."""

import random

import torch
import torch.nn.functional as F

from tests.support import reference
from tests.support.models import VOCABULARY

# (prompt, chosen, rejected) tokens. With a batch of 5, an epoch's last step has 2 rows, fewer than 3 or 4 workers.
SHAPES = [(3, 30, 9), (1, 1, 2), (17, 2, 25), (9, 21, 21), (2, 7, 1), (30, 13, 5), (5, 12, 19)]
BATCH = 5


def pair_rows(shapes=SHAPES):
    """Every other pair's replies begin alike, and the long prompts do too."""
    generator, rows = random.Random(0), []
    for number, lengths in enumerate(shapes):
        prompt, chosen, rejected = ([generator.randrange(5, VOCABULARY) for _ in range(length)] for length in lengths)
        if number % 2 and min(lengths[1:]) > 3:
            rejected[:3] = chosen[:3]
        if len(prompt) > 8:
            prompt[:6] = range(10, 16)
        rows.append({"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected})
    return rows


def verdict_rows():
    return [
        {"prompt_ids": row["prompt_ids"], "completion_ids": row["chosen_ids"], "label": number % 3 != 1}
        for number, row in enumerate(pair_rows())
    ]


class PromptWithImages(list):
    """A prompt's tokens, with all else that a processor made of it."""

    def __init__(self, inputs):
        super().__init__(inputs["input_ids"][0].tolist())
        self.inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}

    def followed_by(self, reply):
        types = {name: F.pad(value, (0, len(reply))) for name, value in self.inputs.items() if "type_ids" in name}
        return self.inputs | types | {"input_ids": torch.tensor([self + reply])}

    def logits_of(self, model, reply):
        return model(**self.followed_by(reply), use_cache=False).logits[0, len(self) - 1 : -1]


def log_probability(model, prompt, reply):
    if isinstance(prompt, PromptWithImages):
        return -F.cross_entropy(prompt.logits_of(model, reply), torch.tensor(reply), reduction="none").double().sum()
    decoder_row = {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
    row = {"input_ids": prompt, "labels": reply} if model.config.is_encoder_decoder else decoder_row
    return -F.cross_entropy(*reference.logits_and_labels(model, row), reduction="none").double().sum()


def _both(model, row):
    return [log_probability(model, row["prompt_ids"], row[side]) for side in ("chosen_ids", "rejected_ids")]


def _means(model, row):
    chosen, rejected = _both(model, row)
    return chosen / len(row["chosen_ids"]), rejected / len(row["rejected_ids"])


def dpo(model, start, rows, beta=0.1, loss="sigmoid", label_smoothing=0, sft_weight=0):
    total = 0
    for row in rows:
        of = _means if loss == "ipo" else _both
        (chosen, rejected), (first_chosen, first_rejected) = of(model, row), of(start, row)
        h = (chosen - first_chosen) - (rejected - first_rejected)
        if loss == "sigmoid":
            total -= (1 - label_smoothing) * F.logsigmoid(beta * h) + label_smoothing * F.logsigmoid(-beta * h)
        else:
            total += (h - 1 / (2 * beta)) ** 2 if loss == "ipo" else torch.relu(1 - beta * h)
        total -= sft_weight * _means(model, row)[0] if sft_weight else 0
    return total / len(rows)


def simpo(model, start, rows, beta=2.0, margin=0.5, sft_weight=0):
    pairs = [_means(model, row) for row in rows]
    return sum(-F.logsigmoid(beta * good - beta * bad - margin) - sft_weight * good for good, bad in pairs) / len(rows)


def orpo(model, start, rows, beta=0.1):
    def odds(mean):
        return mean.exp() / (1 - mean.exp())

    pairs = [_means(model, row) for row in rows]
    return sum(-good - beta * F.logsigmoid(torch.log(odds(good) / odds(bad))) for good, bad in pairs) / len(rows)


def kto_baseline(model, start, rows):
    mismatched = [(row["prompt_ids"], rows[index - 1]["completion_ids"]) for index, row in enumerate(rows)]
    with torch.no_grad():
        ratios = [(log_probability(model, *each) - log_probability(start, *each)).item() for each in mismatched]
    return max(0, sum(ratios) / len(rows))


def kto(model, start, rows, beta=0.1, desirable_weight=1, undesirable_weight=1):
    baseline, total = kto_baseline(model, start, rows), 0
    for row in rows:
        tokens = row["prompt_ids"], row["completion_ids"]
        ratio = log_probability(model, *tokens) - log_probability(start, *tokens)
        if row["label"]:
            total += desirable_weight * (1 - torch.sigmoid(beta * (ratio - baseline)))
        else:
            total += undesirable_weight * (1 - torch.sigmoid(beta * (baseline - ratio)))
    return total / len(rows)


def score(model, tokens):
    ended = [*tokens, model.config.eos_token_id] if model.config.is_encoder_decoder else tokens
    return model(input_ids=torch.tensor([ended])).logits[0, 0].double()


def reward(model, start, rows):
    scores = [[score(model, row["prompt_ids"] + row[side]) for side in ("chosen_ids", "rejected_ids")] for row in rows]
    return sum(-F.logsigmoid(chosen - rejected) for chosen, rejected in scores) / len(rows)


def distill(model, teacher, rows, temperature=1, sft_weight=0):
    def softened(each):
        pairs = [reference.logits_and_labels(each, row) for row in rows]
        return (torch.cat([logits[labels != -100] for logits, labels in pairs]) / temperature).log_softmax(-1)

    divergence = F.kl_div(softened(model), softened(teacher), reduction="batchmean", log_target=True)
    return (1 - sft_weight) * temperature**2 * divergence + sft_weight * reference.loss(model, rows)
