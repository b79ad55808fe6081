"""A preview of the tokenised data: totals, lengths and the first examples, as JSON and for the terminal."""

import math
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.examples import Example, Examples, Role, micro_batch_groups
from raytrain_app.data.preparation import Prepared
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.errors import counted, printable

SAMPLES = 5
_COUNTS = ("rows", "dropped", "truncated", "skipped", "left_out", "equal", "split", "windowed", "unknown_tokens")
_MOST_IN_A_GROUP = 16  # examples of one pair that are shown
_BINS, _BAR = 10, 40
_SHOWN = 1200  # characters shown of each target or non-target span


def totals(examples: Examples, prepared: Prepared | None) -> str:
    tokens, targets = int(examples.token_counts().sum()), int(examples.target_counts().sum())
    counts = [(len(examples), "example"), (tokens, "token"), (targets, "target")]
    roles = np.bincount(examples.roles(), minlength=len(Role)).tolist()
    if roles[Role.CHOSEN]:
        counts[0] = (roles[Role.CHOSEN], "pair")
    elif roles[Role.DESIRABLE] or roles[Role.UNDESIRABLE]:
        counts[:1] = [(roles[role], f"{role.name.lower()} example") for role in (Role.DESIRABLE, Role.UNDESIRABLE)]
    origin = "split off by data.eval_fraction"
    if prepared:
        origin = f"rows of {', '.join(prepared.stats.forms)}" + "; cached" * prepared.was_cached
    return f"{', '.join(counted(*each) for each in counts)} ({origin})"


def data_warnings(stats: DataStats) -> Iterator[str]:
    """Yields a line for whatever data was dropped, truncated or guessed at."""
    yield from stats.notes
    overlong = {"dropped": stats.dropped, "truncated": stats.truncated}
    if cut := [f"{counted(count, 'overlong row')} {how}" for how, count in overlong.items() if count]:
        yield f"{', '.join(cut)}; {stats.overlong[0]}"
    if stats.windowed:
        yield f"{counted(stats.windowed, 'document')} cut into windows"
    if stats.split:
        yield f"{counted(stats.split, 'chat')} split into several examples, so that each reply has its own prompt"
    if stats.left_out:
        yield f"{counted(stats.left_out, 'row')} left out, since label or kto_tag marks the answer as bad"
    if stats.equal:
        once_cut = ", or truncation makes them so" * bool(stats.truncated)
        yield f"{counted(stats.equal, 'pair')} dropped, since the two replies are equal{once_cut}"
    for warning, count in stats.warnings.items():
        yield f"{counted(count, 'row')} {'has' if count == 1 else 'have'} {warning} ({stats.first_places[warning]})"
    if stats.skipped:
        yield f"{counted(stats.skipped, 'bad row')} skipped:"
        yield from (f"  {line}" for line in stats.bad + ["..."] * (stats.skipped > len(stats.bad)))
    if stats.unknown_tokens:
        yield f"{counted(stats.unknown_tokens, 'token')} unknown to the tokenizer, whose text the model never sees"


def describe_data(
    job: Job, examples: dict[str, Examples], prepared: dict[str, Prepared], tokenizer: Any
) -> dict[str, Any]:
    """Describes the first epoch of the training data, with the eval data under `eval`."""
    described, classes = {}, job.objective_settings.class_names
    for name, dataset in examples.items():
        times = np.ones(len(dataset), np.int64)
        if name == "train":
            rows = dataset.rows_by_source()
            drawn = np.bincount(sampler_for(job, rows).epoch(0), minlength=sum(rows))
            times = np.repeat(drawn, dataset.sum_by_row(times))
        sources = listed(getattr(job.data, name) or job.data.train)
        by_source = prepared[name].by_source if name in prepared else [DataStats() for _ in sources]
        positions = dataset.sources()
        described[name] = _described(dataset, times, DataStats.total(by_source), tokenizer, classes)
        described[name]["sources"] = [
            {"path": source.path.partition("?")[0], "name": source.name, "repeat": source.repeat}
            | _described(dataset, times * (positions == position), stats, tokenizer, classes)
            for position, (source, stats) in enumerate(zip(sources, by_source, strict=True))
        ]
    return described["train"] | {"eval": described.get("eval")}


def _described(
    examples: Examples, times: NDArray[np.int64], stats: DataStats, tokenizer: Any, classes: list[str]
) -> dict[str, Any]:
    """`times` says how often each example counts."""
    counted_ones = np.flatnonzero(times)
    lengths = examples.lengths()[counted_ones]
    shortest, longest = (int(lengths.min()), int(lengths.max())) if len(lengths) else (0, 0)
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width, times[counted_ones]).astype(int).tolist()
    bins = zip(range(shortest, longest + 1, width), counts, strict=False)
    groups = micro_batch_groups(examples.take(counted_ones[: SAMPLES * _MOST_IN_A_GROUP]))[:SAMPLES]
    return {
        "examples": int(times.sum()),
        "tokens": int(examples.token_counts() @ times),
        "target_tokens": int(examples.target_counts() @ times),
        **{name: getattr(stats, name) for name in _COUNTS},
        "forms": stats.forms,
        "findings": stats.warnings,
        "longest": longest,
        "histogram": [{"from": low, "to": low + width - 1, "examples": count} for low, count in bins],
        "samples": [_sample(each, at, tokenizer, classes) for at, group in enumerate(groups, 1) for each in group],
        **({"classes": _rows_by_class(examples, times, classes)} if classes else {}),
    }


def _rows_by_class(examples: Examples, times: NDArray[np.int64], classes: list[str]) -> dict[str, int]:
    return dict(zip(classes, np.bincount(examples.classes(), times, len(classes)).astype(int).tolist(), strict=True))


def _sample(example: Example, number: int, tokenizer: Any, classes: list[str]) -> dict[str, Any]:
    def decoded(tokens: list[int]) -> str:
        if tokenizer is None:
            return "".join(f"{token} " for token in tokens)
        return tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    input_ids, labels = example.input_ids.tolist(), example.labels.tolist()
    marked = example.marked_tokens()
    runs = [([token for token, _ in run], is_target) for is_target, run in groupby(marked, lambda pair: pair[1])]
    parts = [{"text": _abridged_images(decoded(tokens), example), "target": is_target} for tokens, is_target in runs]
    target_text = decoded([token for token, is_target in marked if is_target])
    if classes:
        target_text = classes[labels[0]]
        parts += [{"text": "(an image)", "target": False}] * bool(example.images)
        parts += [{"text": " ", "target": False}, {"text": target_text, "target": True}]
    return {
        "number": number,  # which the two replies of a pair share
        "role": Role(example.role).name.lower() if example.role else None,
        "input_ids": input_ids,
        "labels": labels,
        "text": decoded(input_ids) if marked else "",
        "target_text": target_text,
        "parts": parts,
        **({"images": len(example.images)} if example.images else {}),
    }


def _abridged_images(text: str, example: Example) -> str:
    """Writes a run of image tokens as one token and a count."""
    if not example.images:
        return text
    return re.sub(r"(<[^<>]+>)\1{3,}", lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)


def show(console: Console, name: str, described: dict[str, Any], samples: int = SAMPLES) -> None:
    """Prints a part of `describe_data`. Targets are between ⟦ and ⟧, and also green on a terminal."""
    sources = described["sources"]
    labels = [printable(source["name"] or source["path"]) for source in sources]
    for label, source in zip(labels, sources, strict=True):
        whose, most = (f" of {label}", min(samples, 2)) if len(sources) > 1 else ("", samples)
        for sample in (sample for sample in source["samples"] if sample["number"] <= most):
            role = f", {sample['role']}" if sample["role"] else ""
            console.print(Text(f"── {name} example {sample['number']}{whose}{role} (targets are ⟦marked⟧)", "bold"))
            parts = [(_shortened(part["text"]), part["target"]) for part in sample["parts"]]
            console.print(Text.assemble(*((f"⟦{text}⟧", "bold green") if target else text for text, target in parts)))
    console.print(Text(f"── {name} lengths, in tokens", "bold"))
    most = max(each["examples"] for each in described["histogram"])
    for each in described["histogram"]:
        bar = "█" * math.ceil(_BAR * each["examples"] / most)
        console.print(Text(f"{each['from']:>7,} - {each['to']:<7,} {each['examples']:>9,} {bar}".rstrip()))
    if by_size := sorted(described.get("classes", {}).items(), key=lambda item: -item[1]):
        console.print(Text(f"── {name} rows by class, of {len(by_size):,}", "bold"))
        lines = [f"{count:>9,} {printable(label)}" for label, count in by_size]
        console.print(Text("\n".join(lines if len(lines) <= 12 else [*lines[:6], f"{'...':>9}", *lines[-5:]])))
    for label, source in zip(labels, sources, strict=True) if len(sources) > 1 else ():
        console.print(Text(f"{label}: rows {source['rows']:,}  repeat {source['repeat']:g}  {_counts(source)}"))
    console.print(Text(f"{name}: {_counts(described)}\n"))


def _counts(described: dict[str, Any]) -> str:
    names = (
        "examples",
        "tokens",
        "target_tokens",
        "dropped",
        "truncated",
        "skipped",
        *["equal"] * bool(described["equal"]),
    )
    return "  ".join(f"{key} {described[key]:,}" for key in names)


def _shortened(text: str) -> str:
    if len(text) > _SHOWN + 100:
        text = f"{text[: _SHOWN // 2]} … {len(text) - _SHOWN:,} more characters … {text[-_SHOWN // 2 :]}"
    return printable(text)
