"""Tiny classifiers of each problem type, whose tokenizer marks pairs as BERT's does, and the loss of `transformers`."""

from pathlib import Path

import torch
import transformers as tf
from PIL import Image
from tokenizers import processors

from tests.support.images import CLASSES, image_rows
from tests.support.jobs import job_dict
from tests.support.models import tiny_tokenizer

SINGLE, MULTI, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
_FIRST = [
    "the user asks what colour the sky is",
    "blue",
    "the user asks who",
    "green, or red at night, and blue by day",
]
_FIRST += ["a", "blue", "THE SKY"]
_SECOND = ["red", "the answer is that the sky is blue", "a", "the sky", "the user asks", "who", "the answer is red"]
LABELS = {
    SINGLE: [CLASSES[number % 3] for number in range(7)],
    MULTI: [["ant", "cat"], ["bee"], [], ["cat"], ["ant", "bee", "cat"], ["ant"], ["cat", "bee"]],
    REGRESSION: [4.5, 1.25, 3.0, -0.5, 2.75, 1.25, 0.1],
}


def pair_tokenizer():
    tokenizer = tiny_tokenizer(None)
    template = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)])
    tokenizer.backend_tokenizer.post_processor = template
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        pad_token="<pad>",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def save_classifier(folder, base, problem_type):
    """Saves the base with a head for `LABELS`, so that a job and its reference start from the same files."""
    torch.manual_seed(1)
    is_text = (Path(base) / "tokenizer.json").exists()
    names = ["LABEL_0"] if problem_type == REGRESSION else CLASSES
    config = tf.AutoConfig.from_pretrained(base)
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
    config.problem_type, config.pad_token_id = problem_type, 0
    if config.model_type == "deberta-v2":
        config.type_vocab_size = 2
    auto = tf.AutoModelForSequenceClassification if is_text else tf.AutoModelForImageClassification
    auto.from_pretrained(base, config=config, ignore_mismatched_sizes=True).save_pretrained(folder)
    (pair_tokenizer() if is_text else tf.AutoImageProcessor.from_pretrained(base)).save_pretrained(folder)
    return str(folder)


def labelled_job(folder, model, problem_type):
    """Returns a job on pairs of unequal length, or on images, which leaves the problem type to the data."""
    if (Path(model) / "tokenizer.json").exists():
        rows = [{"sentence1": first, "sentence2": second} for first, second in zip(_FIRST, _SECOND, strict=True)]
    else:
        rows = image_rows(folder, len(_FIRST))
    rows = [row | {"label": label} for row, label in zip(rows, LABELS[problem_type], strict=True)]
    return job_dict(folder, model, rows) | {"objective": "classify"}


def own_loss(model, rows, files, images_in):
    """The mean of the loss that the model's own forward pass gives each row, which its `problem_type` chooses."""
    is_text = "image" not in rows[0]
    reader = (tf.AutoTokenizer if is_text else tf.AutoImageProcessor).from_pretrained(files)
    losses = []
    for row in rows:
        given = (row["sentence1"], row["sentence2"]) if is_text else (Image.open(images_in / row["image"]),)
        label = row["label"]
        if isinstance(label, list):
            label = [float(name in label) for name in model.config.id2label.values()]
        elif isinstance(label, str):
            label = model.config.label2id[label]
        losses.append(model.eval()(**reader(*given, return_tensors="pt"), labels=torch.tensor([label])).loss)
    return torch.stack(losses).mean()
