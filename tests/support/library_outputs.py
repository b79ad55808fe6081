"""A script that loads exports with whichever `transformers` is on the path, and saves what each computes.

    python library_outputs.py CASES.json OUTPUTS.pt

CASES.json maps a name to a folder, the auto class that loads it, and the base if the folder is an adapter.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as tf
from PIL import Image

TEXTS = ["<a> is   12.5\n\n  7 ", "red"]
CHAT = [{"role": "user", "content": TEXTS[0]}]
IMAGE = Image.radial_gradient("L").convert("RGB")


def inputs_for(folder, auto):
    if auto == "ImageClassification":
        return tf.AutoImageProcessor.from_pretrained(folder)(IMAGE, return_tensors="pt")
    if auto == "ImageTextToText":
        processor = tf.AutoProcessor.from_pretrained(folder)
        question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": TEXTS[0]}]}
        prompt = processor.apply_chat_template([question], add_generation_prompt=True)
        return processor(text=[prompt], images=[[IMAGE]], return_tensors="pt")
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    if auto == "CausalLM":
        return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return {**inputs, "decoder_input_ids": inputs.input_ids} if auto == "Seq2SeqLM" else inputs


@torch.no_grad()
def outputs_of(folder, auto, base):
    inputs = inputs_for(folder, auto)
    model = getattr(tf, f"AutoModelFor{auto}").from_pretrained(base or folder, dtype=torch.float32)
    if base:
        from peft import PeftModel

        size = len(tf.AutoTokenizer.from_pretrained(folder))
        if size > model.config.vocab_size:
            model.resize_token_embeddings(size)
        model = PeftModel.from_pretrained(model, folder)
    if auto == "CausalLM":
        model.generate(**inputs, max_new_tokens=1)  # which refuses inputs that the model does not take
    logits = model.eval()(**inputs).logits[..., -64:]
    if auto == "ImageTextToText":  # the two releases give an image other features, in the base too
        logits = logits[:, : inputs["input_ids"][0].tolist().index(model.config.image_token_id)]
    return {"input_ids": inputs.get("input_ids"), "pixels": inputs.get("pixel_values"), "logits": logits.clone()}


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    torch.save((tf.__version__, {name: outputs_of(*case) for name, case in cases.items()}), sys.argv[2])
