"""Tiny classifiers and vision-language models with their processors, images, and plain references for them."""

import copy
import json
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers as tf
from PIL import Image

from raytrain_app.model.compat import without_video
from tests.support.models import VOCABULARY, config_of, tiny_tokenizer

CLASSES = ["ant", "bee", "cat"]
_LAYERS = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 3}
_ENCODER = {**_LAYERS, "vocab_size": VOCABULARY, "pad_token_id": 0, "max_position_embeddings": 128}
_ENCODER |= {"initializer_range": 0.2}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_SPECIAL_IDS = {"bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
ENCODERS = {
    "bert": _ENCODER | _NO_DROPOUT,
    "roberta": _ENCODER | _NO_DROPOUT,
    "distilbert": {"vocab_size": VOCABULARY, "dim": 24, "hidden_dim": 20, "n_layers": 2, "n_heads": 3}
    | {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0, "initializer_range": 0.2},
    "modernbert": _ENCODER | _SPECIAL_IDS | {"local_attention": 4, "classifier_pooling": "mean"},
    "deberta-v2": _ENCODER | _NO_DROPOUT | {"pooler_hidden_size": 24},  # it can't be packed
}
_IMAGE_MODELS = {
    "resnet": {"embedding_size": 5, "hidden_sizes": [12, 20], "depths": [1, 2], "num_labels": 7},
    "vit": {**_LAYERS, "image_size": 32, "patch_size": 8, "initializer_range": 0.2, "num_labels": 7},
}


def _shaken(model):
    """Zeros and ones would hide a lost bias, gain or statistic."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.any()):
                tensor += 0.3 * torch.rand_like(tensor) if "running" in name else 0.1 * torch.randn_like(tensor)
    return model


def save_classifier_base(folder, family):
    """Saves a masked language model, or an image classifier of other classes, as a hub would have it."""
    torch.manual_seed(0)
    if family in ENCODERS:
        config = tf.AutoConfig.for_model(family, **ENCODERS[family])
        _shaken(tf.AutoModelForMaskedLM.from_config(config)).save_pretrained(folder)
        tiny_tokenizer(None, adds="<s> $A </s>").save_pretrained(folder)
        return str(folder)
    config = tf.AutoConfig.for_model(family, **_IMAGE_MODELS[family])
    _shaken(tf.AutoModelForImageClassification.from_config(config)).save_pretrained(folder)
    if family == "resnet":
        tf.ConvNextImageProcessorPil(size={"shortest_edge": 32}).save_pretrained(folder)
    else:
        tf.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return str(folder)


def picture(seed, size=None):
    """Smooth noise, in which the channel `seed % 3` is the brightest."""
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 150, (5, 5, 3), np.uint8)
    pixels[..., seed % 3] += 100
    return Image.fromarray(pixels).resize(size or tuple(random.integers(20, 70, 2)), Image.Resampling.BILINEAR)


def image_rows(folder, count):
    """Saves images under `folder`, and returns rows that name them relative to it."""
    (folder / "pictures").mkdir(exist_ok=True, parents=True)
    for number in range(count):
        picture(number).save(folder / f"pictures/{number}.png")
    return [{"image": f"pictures/{number}.png", "label": CLASSES[number % 3]} for number in range(count)]


def load_classifier(folder):
    is_text = (Path(folder) / "tokenizer.json").exists()
    auto = tf.AutoModelForSequenceClassification if is_text else tf.AutoModelForImageClassification
    return auto.from_pretrained(folder, attn_implementation="eager").eval()


def class_logits(model, rows, files, images_in=None, as_one_batch=False):
    """`files` is the folder of the tokenizer or the processor."""
    if "text" in rows[0]:
        tokenizer = tf.AutoTokenizer.from_pretrained(files)
        return torch.cat([model(input_ids=torch.tensor([tokenizer(row["text"]).input_ids])).logits for row in rows])
    processor = tf.AutoImageProcessor.from_pretrained(files)
    pixels = processor([Image.open(images_in / row["image"]) for row in rows], return_tensors="pt").pixel_values
    if as_one_batch:
        return model.train()(pixel_values=pixels).logits
    return torch.cat([model.eval()(pixel_values=each[None]).logits for each in pixels])


def class_loss(model, rows, **options):
    labels = torch.tensor([model.config.label2id[str(row["label"])] for row in rows])
    return F.cross_entropy(class_logits(model, rows, **options), labels)


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VISION_LANGUAGE = ("smolvlm", "qwen3-vl", "gemma3")


def save_vision_language_model(folder, family):
    torch.manual_seed(0)
    tokenizer = tiny_tokenizer(None)
    text = {"vocab_size": VOCABULARY + 48, "eos_token_id": 4}

    def added(**tokens):
        tokenizer.add_special_tokens({"additional_special_tokens": list(tokens.values())})
        return {name: tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()}

    if family == "smolvlm":
        images = tf.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
        tokenizer.add_tokens(["<global-img>", *tiles], special_tokens=True)
        processor = tf.Idefics3Processor(images, tokenizer, image_seq_len=4)
        processor.chat_template = _TEMPLATE.replace("IMAGE", "<image>")
        parts = {"text_config": config_of("llama-untied", **text).to_dict(), "vision_config": _TOWER}
        config = tf.Idefics3Config(**copy.deepcopy(parts), image_token_id=processor.image_token_id, pad_token_id=0)
    elif family == "gemma3":
        tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
        ids = {f"{name}_index": value for name, value in added(**tokens).items()}
        tokenizer.save_pretrained(folder)
        tokenizer = tf.AutoTokenizer.from_pretrained(folder, extra_special_tokens=tokens)
        images = tf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = tf.Gemma3Processor(images, tokenizer, _TEMPLATE.replace("IMAGE", "<start_of_image>"), 4)
        parts = {
            "text_config": config_of("gemma3", **text, sliding_window=6, final_logit_softcapping=None).to_dict(),
            "vision_config": _TOWER,
        }
        config = tf.Gemma3Config(**copy.deepcopy(parts), mm_tokens_per_image=4, **ids)
    else:
        marks = {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
        ids = added(**marks, image_token_id="<|image_pad|>", video_token_id="<|video_pad|>")
        if family == "qwen2.5-vl":
            return _save_qwen2_5_vl(folder, tokenizer, text, ids)
        images = tf.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 900})
        template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
        processor = without_video(tf.Qwen3VLProcessor)(images, tokenizer, chat_template=template)
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
        language = config_of("qwen3", **text, rope_parameters=rope).to_dict()
        tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 48}
        tower |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        config = tf.Qwen3VLConfig(text_config=language | {"model_type": "qwen3_vl_text"}, vision_config=tower, **ids)
    config.vision_config.initializer_range = 0.2
    _shaken(tf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _save_qwen2_5_vl(folder, tokenizer, text, ids):
    """As in the published checkpoints, the processor's file has `min_pixels` and `max_pixels`, and no `size`."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 1]}
    language = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "initializer_range": 0.2}
    language |= text | {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": rope, "bos_token_id": 1}
    tower = {"hidden_size": 16, "intermediate_size": 16, "depth": 2, "num_heads": 2, "out_hidden_size": 24}
    tower |= {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1], "initializer_range": 0.2}
    config = tf.Qwen2_5_VLConfig(text_config=language, vision_config=tower, **ids)
    _shaken(tf.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer.save_pretrained(folder)
    settings = {"min_pixels": 256, "max_pixels": 4096, "patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
    settings |= {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(settings))
    return str(folder)


def load_vision_language(folder):
    """Returns the model and its processor, which has no part for videos, since that needs torchvision."""
    name = json.loads(max(Path(folder).glob("*processor_config.json")).read_text())["processor_class"]
    model = tf.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()
    return model, without_video(getattr(tf, name)).from_pretrained(folder)


def served_inputs(processor, messages, images_in, as_prompt):
    """Returns the model's inputs, as a server makes them from messages whose parts name image files."""
    parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
    images = [Image.open(images_in / part["image"]) for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=as_prompt)
    text = text if as_prompt else text.removesuffix("\n")
    return processor(text=[text], images=[images] if images else None, return_tensors="pt")


def chat_loss(model, rows, processor, images_in):
    """The mean cross-entropy of every reply, each in a forward pass of its own."""
    losses = []
    for messages in (row["messages"] for row in rows):
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            start = served_inputs(processor, messages[:turn], images_in, True).input_ids.shape[1]
            inputs = served_inputs(processor, messages[: turn + 1], images_in, False)
            logits = model(**inputs, use_cache=False).logits[0, start - 1 : -1]
            losses.append(F.cross_entropy(logits, inputs.input_ids[0, start:], reduction="none"))
    return torch.cat(losses).mean()
