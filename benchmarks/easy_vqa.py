"""SmolVLM-256M with LoRA on easy-VQA: exact match before and after, and the export through plain `transformers`."""

import json
import random
import tempfile
import zipfile
from pathlib import Path

import transformers as tf
from common import parser, run_job

MODEL, QUESTIONS = "HuggingFaceTB/SmolVLM-256M-Instruct", 150
# The pictures have 64 x 64 pixels. At 128, one has 64 patches, which the connector makes 4 tokens.
SMALL = {"do_image_splitting": False, "size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}


def write_rows(folder: Path, split: str) -> list[dict]:
    questions = json.loads((folder / split / "questions.json").read_text())
    random.Random(0).shuffle(questions)
    rows = [{"prompt": asked, "completion": answer, "image": f"images/{at}.png"} for asked, answer, at in questions]
    (folder / split / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def served_answers(export: Path, rows: list[dict], images: Path) -> list[str]:
    processor = tf.AutoProcessor.from_pretrained(export)
    model = tf.AutoModelForImageTextToText.from_pretrained(export, dtype="float32")
    answers = []
    for row in rows:
        parts = [{"type": "image", "path": str(images / row["image"])}, {"type": "text", "text": row["prompt"]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template([{"role": "user", "content": parts}], **options)
        tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs.input_ids.shape[1] :]
        answers.append(processor.decode(tokens, skip_special_tokens=True).strip())
    return answers


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--steps", type=int, default=80)
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        zipfile.ZipFile(arguments.data / "easy_vqa/easy_vqa_cut.zip").extractall(folder)
        write_rows(folder, "train")
        held_out = write_rows(folder, "test")[:QUESTIONS]
        sources = {"train": 16 * arguments.steps, "eval": QUESTIONS}
        paths = {"train": folder / "train/rows.jsonl", "eval": folder / "test/rows.jsonl"}
        job = {
            "model": {"path": MODEL, "lora": {}, "processor": SMALL | {"image_seq_len": 4}},
            "data": {key: {"path": str(paths[key]), "limit": rows} for key, rows in sources.items()},
            "train": {"batch_size": 16, "learning_rate": 1e-3, "warmup": 0.1, "precision": "fp32"},
            "eval": {"metrics": ["exact_match"], "max_new_tokens": 4},
        }
        _, metrics = run_job(job, folder / "runs")
        print(f"exact match {metrics['initial_eval_exact_match']:.1f} before, {metrics['eval_exact_match']:.1f} after")
        answers = served_answers(folder / "runs/run/model", held_out, folder / "test")
        right = sum(answer == row["completion"] for answer, row in zip(answers, held_out, strict=True))
        print(f"the export, through plain transformers: {100 * right / QUESTIONS:.1f}")


if __name__ == "__main__":
    main()
