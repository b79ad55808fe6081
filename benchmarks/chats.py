"""Tokenising chats: the seconds that one process takes to encode each set of rows, as a median.

To compare two releases, run this file with each one's checkout on PYTHONPATH.
"""

import json
import statistics
import time
from datetime import date
from importlib.util import find_spec
from pathlib import Path

from common import SMOL, parser
from transformers import AutoTokenizer

from raytrain_app.config.schema.data import DataSection
from raytrain_app.data.tokenize.decoder import DecoderRows
from raytrain_app.data.tokenize.vocabulary import Vocabulary


def template(name: str) -> str:
    return (Path(find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja").read_text()


def cases(data: Path) -> dict[str, tuple[str | None, list[dict]]]:
    maths = [json.loads(line) for line in (data / "gsm8k/train.jsonl").read_text().splitlines()[:1000]]
    talks = json.loads((data / "chat_sharegpt/dummy_conversation.json").read_text())
    tools = json.loads((data / "chat_sharegpt/glaive_toolcall_en_demo.json").read_text())
    turns = [{"role": ("user", "assistant")[number % 2], "content": f"Message {number}."} for number in range(2000)]
    return {
        "one exchange": (None, [{"prompt": row["question"], "completion": row["answer"]} for row in maths]),
        "short chats": (None, talks),
        "short chats, llama3_2": (template("llama3_2"), talks),
        "8 exchanges": (None, [{"messages": turns[start : start + 16]} for start in range(0, 1000, 2)]),
        "tool chats, qwen2_5": (template("qwen2_5"), tools),
        "short chats, qwen3 (split)": (template("qwen3"), talks),
        "2,000 messages": (None, [{"messages": turns}]),
        "2,000 messages, qwen3 (split)": (template("qwen3"), [{"messages": turns}]),
    }


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--repeats", type=int, default=5)
    args = options.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    for name, (source, rows) in cases(args.data).items():
        seconds = []
        for _ in range(args.repeats if len(rows) > 1 else 2):
            started = time.perf_counter()
            vocabulary = Vocabulary(tokenizer, len(tokenizer))
            encoder = DecoderRows(DataSection(train="-", chat_template=source), vocabulary, date.today())
            for row in rows:
                encoder.encode(row)
            seconds.append(time.perf_counter() - started)
        print(f"== {name}: {statistics.median(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    main()
