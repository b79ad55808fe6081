"""Reads report.html as a browser would, and writes runs by hand to make one from."""

import json
from html.parser import HTMLParser
from pathlib import Path

from raytrain_app import load_job
from raytrain_app.reporting.page.writing import write_report
from raytrain_app.run.folder import Record, RunFolder

MARKUP = '</td><script>x</script><img src="http://127.0.0.1:9/a">{{ 7 * 7 }}&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text())
        self.text = "|".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] * bool(text.strip())

    def curves(self):
        return [
            [tuple(map(float, xy.split(","))) for xy in each["points"].split()]
            for tag, each in self.tags
            if tag == "polyline"
        ]

    def part(self, start, end):
        """Returns the text between two headings."""
        assert f"|{start}|" in self.text
        return self.text.partition(f"|{start}|")[2].partition(f"|{end}|")[0]

    def chart_titles(self):
        return [each["aria-label"].removesuffix(" by step") for tag, each in self.tags if tag == "svg"]


def page_of(*folders):
    return Page(Path(write_report(list(map(str, folders)), str(folders[0].parent / "page.html"))))


def write_run(folder, *overrides, initial=None, evaluations=None, steps=4, replies=(), content=None, **start):
    """Writes a finished run by hand. `evaluations` has each evaluated step's fields, and `replies` (before, after)."""
    base = {"model": {"path": "org/base"}, "data": {"train": "/data/train.jsonl", "eval": "/data/eval.jsonl"}}
    job = load_job(base | {"name": folder.name, "storage": str(folder.parent)}, [f"train.steps={steps}", *overrides])
    RunFolder.of(job).store(job, Record("2026-01-01", content or {}, {}, id="0" * 16))
    costs = {"grad_norm": 1.0, "tokens": 10, "seconds": 1.0, "peak_memory_bytes": 1 << 20}
    lines = [
        {"step": step, "loss": 2 / step} | costs | (evaluations or {}).get(step, {}) for step in range(1, steps + 1)
    ]
    start |= {"time": "2026-01-01T00:00:00", "after_step": 0, "settings": "1 worker", "ended": "finished"}
    start |= {"nodes": ["node"], "shard_groups": [[0]], "context_groups": [[0]], "initial": initial}
    start["initial_replies"] = [before["text"] for before, _ in replies]
    start["initial_outcomes"] = [before for before, _ in replies]
    for name, rows in {"metrics": lines, "starts": [start], "generations": [after for _, after in replies]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    before = {f"initial_{name}": value for name, value in (initial or {}).items()}
    RunFolder.of(job).finish({"steps": steps, "exported_step": steps} | lines[-1] | before)
    return folder


def reply_pair(prompt, before, after, reference="right"):
    """Returns a prompt's replies before and after training, for `write_run`."""
    asked = f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
    generation = {"prompt": asked, "text": after, "references": [reference], "right": after == reference}
    return {"text": before, "right": before == reference}, generation
