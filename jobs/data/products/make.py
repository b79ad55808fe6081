"""Writes the multiplications of the agent examples. Run it from the repository's root, with `python -m`."""

import json
import random
from pathlib import Path

from transformers.utils import get_json_schema

from jobs.rewards import multiply

QUESTIONS = ("What is {} times {}?", "Multiply {} by {}.", "There are {} boxes of {} nails. How many nails is that?")


def main() -> None:
    generator = random.Random(0)
    pairs = generator.sample([(a, b) for a in range(23, 100) for b in range(23, 100)], 192)
    rows = [{"prompt": generator.choice(QUESTIONS).format(a, b), "answer": str(a * b)} for a, b in pairs]
    chats = []
    for number, ((a, b), row) in enumerate(zip(pairs[:96], rows, strict=False)):
        call = {"type": "function", "function": {"name": "multiply", "arguments": {"a": a, "b": b}}}
        calling = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": "multiply", "content": row["answer"]},
            {"role": "assistant", "content": row["answer"]},
        ]
        guessing = [{"role": "assistant", "content": f"About {round(a * b, -2)}."}]
        turns = guessing if number % 3 else calling
        chats.append(
            {"messages": [{"role": "user", "content": row["prompt"]}, *turns], "tools": [get_json_schema(multiply)]}
        )
    for name, part in {"chats": chats, "train": rows[96:160], "eval": rows[160:]}.items():
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    main()
