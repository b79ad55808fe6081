"""What a user would write with `transformers` alone in place of `raytrain predict` and `raytrain evaluate`."""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

options = argparse.ArgumentParser(description=__doc__)
options.add_argument("model")
options.add_argument("rows", type=Path)
options.add_argument("--loss", action="store_true", help="compute the mean loss of the answers")
options.add_argument("--new-tokens", type=int, default=0, help="generate replies of up to this many tokens")
arguments = options.parse_args()

torch.set_grad_enabled(False)
tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
rows = [json.loads(line) for line in arguments.rows.read_text().splitlines()]
chats = [[{"role": "user", "content": row["question"]}] for row in rows]
result = {}

if arguments.loss:
    total, targets = 0.0, 0
    for chat, row in zip(chats, rows, strict=True):
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        answer = [*tokenizer(row["answer"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        targets += len(answer)
    result["loss"] = total / targets

if arguments.new_tokens:
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    output = model.generate(**batch, max_new_tokens=arguments.new_tokens, do_sample=False)
    replies = tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    result["replies"] = [reply.strip() for reply in replies]
    result["exact_match"] = (
        100 * sum(a == row["answer"] for a, row in zip(result["replies"], rows, strict=True)) / len(rows)
    )

print(json.dumps(result))
