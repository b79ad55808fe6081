"""A preview of the tokenised data: totals, lengths and the first examples, as JSON."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from raytrain_app.config.schema.data import listed
from raytrain_app.config.schema.job import Job
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import Example, Role, micro_batch_groups
from raytrain_app.data.preparation import Prepared
from raytrain_app.data.tokenize.stats import DataStats
from raytrain_app.errors import counted

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SAMPLES = 5
_COUNTS = ("rows", "dropped", "truncated", "skipped", "left_out", "equal", "split", "windowed", "unknown_tokens")
_COUNTS_OF_OVERLAPS = ("copies", "leaked")
_MOST_IN_A_GROUP = 16  # examples of one pair that are shown
_BINS = 10


def totals(examples: Examples, prepared: Prepared | None) -> str:
    """Returns one line that counts the examples, tokens and targets, and says where they came from."""
    tokens, targets = (int(counts.sum()) for counts in _token_and_target_counts(examples))
    counts = [(len(examples), "example"), (tokens, "token"), (targets, "target")]
    roles = np.bincount(examples.roles(), minlength=len(Role)).tolist()
    if examples.has_tasks:
        counts = [(len(examples), "prompt"), (tokens, "token")]
    elif roles[Role.CHOSEN]:
        counts[0] = (roles[Role.CHOSEN], "pair")
    elif roles[Role.DESIRABLE] or roles[Role.UNDESIRABLE]:
        counts[:1] = [(roles[role], f"{role.name.lower()} example") for role in (Role.DESIRABLE, Role.UNDESIRABLE)]
    origin = "split off by data.eval_fraction"
    if prepared:
        origin = f"rows of {', '.join(prepared.stats.forms)}"
        if prepared.was_cached:
            origin += "; cached"
    return f"{', '.join(counted(*each) for each in counts)} ({origin})"


def _token_and_target_counts(examples: Examples) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Counts each example's tokens and targets. A prompt's placeholder is neither."""
    tokens = examples.token_counts()
    targets = examples.target_counts()
    return (tokens - targets, np.zeros_like(targets)) if examples.has_tasks else (tokens, targets)


def data_warnings(stats: DataStats) -> Iterator[str]:
    """Yields a line for whatever data was dropped, truncated or guessed at."""
    yield from stats.notes
    if stats.unused:
        yield f"unused columns: {', '.join(f'{name:.60}' for name in stats.unused)}"
    overlong = {"dropped": stats.dropped, "truncated": stats.truncated}
    cut = [f"{counted(count, 'overlong row')} {how}" for how, count in overlong.items() if count]
    if cut:
        yield f"{', '.join(cut)}; {stats.overlong[0]}"
    if stats.windowed:
        yield f"{counted(stats.windowed, 'document')} cut into windows"
    if stats.split:
        yield f"{counted(stats.split, 'chat')} split into several examples, so that each reply has its own prompt"
    if stats.left_out:
        yield f"{counted(stats.left_out, 'row')} left out, since label or kto_tag marks the answer as bad"
    if stats.equal:
        once_cut = ", or truncation makes them so" if stats.truncated else ""
        yield f"{counted(stats.equal, 'pair')} dropped, since the two replies are equal{once_cut}"
    for warning, count in stats.warnings.items():
        yield f"{counted(count, 'row')} {'has' if count == 1 else 'have'} {warning} ({stats.first_places[warning]})"
    if stats.skipped:
        yield f"{counted(stats.skipped, 'bad row')} skipped:"
        yield from (f"  {line}" for line in stats.bad)
        if stats.skipped > len(stats.bad):
            yield "  ..."
    if stats.unknown_tokens:
        yield f"{counted(stats.unknown_tokens, 'token')} unknown to the tokenizer, whose text the model never sees"


def describe_data(
    job: Job, examples: dict[str, Examples], prepared: dict[str, Prepared], tokenizer: "PreTrainedTokenizerBase | None"
) -> dict[str, Any]:
    """Describes the first epoch of the training data, with the eval data under `eval`."""
    described = {}
    classes = job.objective_settings.class_names
    for name, dataset in examples.items():
        times = np.ones(len(dataset), np.int64)
        if name == "train":
            rows = dataset.rows_by_source()
            drawn = np.bincount(sampler_for(job, rows).epoch(0), minlength=sum(rows))
            times = np.repeat(drawn, dataset.sum_by_row(times))
        sources = listed(getattr(job.data, name) or job.data.train)
        by_source = prepared[name].by_source if name in prepared else [DataStats() for _ in sources]
        if job.data.eval_fraction:
            by_source = _with_rows_moved(by_source, examples["eval"], 1 if name == "eval" else -1)
        positions = dataset.sources()
        described[name] = _described(dataset, times, DataStats.total(by_source), tokenizer, classes)
        described[name]["sources"] = [
            {"path": source.path.partition("?")[0], "name": source.name, "repeat": source.repeat}
            | _described(dataset, times * (positions == position), stats, tokenizer, classes)
            for position, (source, stats) in enumerate(zip(sources, by_source, strict=True))
        ]
    return described["train"] | {"eval": described.get("eval")}


def _with_rows_moved(by_source: list[DataStats], held_out: Examples, sign: int) -> list[DataStats]:
    """Adds each source's held-out rows to its count of rows, or subtracts them."""
    _, row_starts = np.unique(held_out.row_numbers(), return_index=True)
    counts = np.bincount(held_out.sources()[row_starts], minlength=len(by_source)).tolist()
    return [replace(stats, rows=stats.rows + sign * count) for stats, count in zip(by_source, counts, strict=True)]


def _described(
    examples: Examples,
    times: NDArray[np.int64],
    stats: DataStats,
    tokenizer: "PreTrainedTokenizerBase | None",
    classes: list[str],
) -> dict[str, Any]:
    """Describes the examples, each of which counts as often as `times` says."""
    included = np.flatnonzero(times)
    tokens, targets = _token_and_target_counts(examples)
    lengths = (tokens if examples.has_tasks else examples.lengths())[included]
    shortest = int(lengths.min()) if len(lengths) else 0
    longest = int(lengths.max()) if len(lengths) else 0
    width = (longest - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width, times[included]).astype(int).tolist()
    bins = zip(range(shortest, longest + 1, width), counts, strict=False)
    groups = micro_batch_groups(examples.take(included[: SAMPLES * _MOST_IN_A_GROUP]))[:SAMPLES]
    description = {
        "examples": int(times.sum()),
        "tokens": int(tokens @ times),
        "target_tokens": int(targets @ times),
        **{name: getattr(stats, name) for name in (*_COUNTS, *_COUNTS_OF_OVERLAPS)},
        "forms": stats.forms,
        "findings": stats.warnings,
        "unused": stats.unused,
        "longest": longest,
        "histogram": [{"from": low, "to": low + width - 1, "examples": count} for low, count in bins],
        "samples": [_sample(each, at, tokenizer, classes) for at, group in enumerate(groups, 1) for each in group],
    }
    if classes:
        description |= _described_labels(examples, times, classes)
    return description


def _described_labels(examples: Examples, times: NDArray[np.int64], classes: list[str]) -> dict[str, Any]:
    """Returns the number of rows of each class, or the range of a regression's scores."""
    (first,) = examples.take([0])
    if first.scores is not None:
        owners, scores = examples.flattened("scores")
        drawn = np.repeat(scores, times[owners]).astype(np.float64)
        figures = {"min": drawn.min(), "mean": drawn.mean(), "max": drawn.max()} if len(drawn) else {}
        return {"scores": {name: float(f"{value:.7g}") for name, value in figures.items()}}
    owners, indices = examples.flattened("labels" if first.class_set is None else "class_set")
    counts = np.bincount(indices, times[owners], len(classes)).astype(int).tolist()
    return {"classes": dict(zip(classes, counts, strict=True))}


def label_text(example: Example, classes: list[str]) -> str:
    if example.scores is not None:
        return ", ".join(f"{score:.7g}" for score in example.scores.tolist())
    indices = example.labels if example.class_set is None else example.class_set
    return ", ".join(classes[index] for index in indices.tolist())


def _sample(
    example: Example, number: int, tokenizer: "PreTrainedTokenizerBase | None", classes: list[str]
) -> dict[str, Any]:
    def decoded(tokens: list[int]) -> str:
        if tokenizer is None:
            return "".join(f"{token} " for token in tokens)
        return tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    input_ids = example.input_ids.tolist()
    labels = example.labels.tolist()
    marked = example.marked_tokens()
    if example.task:  # its one target is a placeholder
        input_ids = example.last_turn()[0].tolist()
        labels = []
        marked = [(token, False) for token in input_ids]
    parts = []
    for is_target, run in groupby(marked, lambda marked_token: marked_token[1]):
        text = decoded([token for token, _ in run])
        parts.append({"text": _abridged_images(text, example), "target": is_target})
    target_text = decoded([token for token, is_target in marked if is_target])
    if classes:
        target_text = label_text(example, classes)
        if example.images:
            parts.append({"text": "(an image)", "target": False})
        parts += [{"text": " ", "target": False}, {"text": target_text, "target": True}]
    sample = {
        "number": number,  # which the two replies of a pair share
        "role": Role(example.role).name.lower() if example.role else None,
        "input_ids": input_ids,
        "labels": labels,
        "text": decoded(input_ids) if marked else "",
        "target_text": target_text,
        "parts": parts,
    }
    if example.task:
        sample["references"] = example.references or []
    if example.token_type_ids is not None:
        sample["token_type_ids"] = example.token_type_ids.tolist()
    if example.class_set is not None:
        sample["labels"] = example.class_set.tolist()
    if example.scores is not None:
        sample["labels"] = example.scores.tolist()
    if example.images:
        sample["images"] = len(example.images)
    return sample


def _abridged_images(text: str, example: Example) -> str:
    """Writes a run of image tokens as one token and a count."""
    if not example.images:
        return text
    return re.sub(r"(<[^<>]+>)\1{3,}", lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", text)
