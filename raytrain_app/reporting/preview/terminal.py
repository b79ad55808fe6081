"""Prints the preview of a job's data for a person."""

import math
from typing import Any

from rich.console import Console
from rich.text import Text

from raytrain_app.errors import counted, printable
from raytrain_app.reporting.amounts import figure
from raytrain_app.reporting.preview import SAMPLES

_BAR = 40
_SHOWN = 1200  # characters shown of each target or non-target span
_SHOWN_OF_AN_EPISODE = 8000  # whose prompt has all the tools' schemas in its middle


def show_preview(console: Console, preview: dict[str, Any]) -> None:
    _show_data(console, "train", preview)
    if preview["eval"]:
        _show_data(console, "eval", preview["eval"], samples=1)
    if "rewards" in preview:
        _show_trial(console, preview["rewards"])


def _show_data(console: Console, name: str, described: dict[str, Any], samples: int = SAMPLES) -> None:
    """Prints a part of `describe_data`. Targets are between ⟦ and ⟧, and also green on a terminal."""
    sources = described["sources"]
    labels = [printable(source["name"] or source["path"]) for source in sources]
    for label, source in zip(labels, sources, strict=True):
        if len(sources) > 1:
            _show_samples(console, name, f" of {label}", source["samples"], min(samples, 2))
        else:
            _show_samples(console, name, "", source["samples"], samples)
    _show_histogram(console, name, described["histogram"])
    if described.get("classes"):
        _show_classes(console, name, described["classes"])
    if described.get("scores"):
        console.print(Text(f"── {name} scores", "bold"))
        console.print(Text("  ".join(f"{key} {value:g}" for key, value in described["scores"].items())))
    are_prompts = _is_a_prompt(described["samples"][0])
    if len(sources) > 1:
        for label, source in zip(labels, sources, strict=True):
            counts = _counts(source, are_prompts)
            console.print(Text(f"{label}: rows {source['rows']:,}  repeat {source['repeat']:g}  {counts}"))
    console.print(Text(f"{name}: {_counts(described, are_prompts)}\n"))


def _is_a_prompt(sample: dict[str, Any]) -> bool:
    return "references" in sample


def _show_samples(console: Console, name: str, whose: str, samples: list[dict[str, Any]], count: int) -> None:
    for sample in samples:
        if sample["number"] > count:
            continue
        role = f", {sample['role']}" if sample["role"] else ""
        title = f"example {sample['number']}{whose}{role} (targets are ⟦marked⟧)"
        if _is_a_prompt(sample):
            title = f"prompt {sample['number']}{whose}"
        console.print(Text(f"── {name} {title}", "bold"))
        spans: list[str | tuple[str, str]] = []
        for part in sample["parts"]:
            text = _shortened(part["text"])
            spans.append((f"⟦{text}⟧", "bold green") if part["target"] else text)
        console.print(Text.assemble(*spans))
        for reference in sample.get("references", [])[:SAMPLES]:
            console.print(Text.assemble(("Right answer: ", "bold"), _shortened(reference)))


def _show_trial(console: Console, trial: dict[str, Any]) -> None:
    """Prints the first episode's prompt, if there are episodes, and what each reward gave the trial's replies."""
    place = printable(trial["place"])
    if "prompt" in trial:
        title = f"the first episode's whole prompt, as the model gets it ({counted(trial['prompt_tokens'], 'token')})"
        console.print(Text(f"── {title}", "bold"))
        console.print(Text(_shortened(trial["prompt"], _SHOWN_OF_AN_EPISODE)))
        console.print(Text("The prompts and lengths above lack what the tools and the environment add.\n"))
    console.print(Text(f"── rewards, tried on {place}", "bold"))
    labels = ["The row's own answer", "A wrong reply"][-len(trial["replies"]) :]
    width = max(map(len, [*trial["values"], *trial["not_tried"]]))
    for number, (label, reply) in enumerate(zip(labels, trial["replies"], strict=True)):
        console.print(Text.assemble((f"{label}: ", "bold"), _shortened(reply)))
        for name, values in trial["values"].items():
            value = "does not apply" if values[number] is None else figure(values[number])
            console.print(Text(f"  {name:<{width}}  {value}"))
        for name in trial["not_tried"]:
            console.print(Text(f"  {name:<{width}}  not tried, since only the workers load a reward model"))


def _show_histogram(console: Console, name: str, bins: list[dict[str, int]]) -> None:
    console.print(Text(f"── {name} lengths, in tokens", "bold"))
    most = max(each["examples"] for each in bins)
    for each in bins:
        bar = "█" * math.ceil(_BAR * each["examples"] / most)
        console.print(Text(f"{each['from']:>7,} - {each['to']:<7,} {each['examples']:>9,} {bar}".rstrip()))


def _show_classes(console: Console, name: str, rows_by_class: dict[str, int]) -> None:
    by_size = sorted(rows_by_class.items(), key=lambda item: -item[1])
    console.print(Text(f"── {name} rows by class, of {len(by_size):,}", "bold"))
    lines = [f"{count:>9,} {printable(label)}" for label, count in by_size]
    if len(lines) > 12:
        lines = [*lines[:6], f"{'...':>9}", *lines[-5:]]
    console.print(Text("\n".join(lines)))


def _counts(described: dict[str, Any], are_prompts: bool) -> str:
    names = ["examples", "tokens", "target_tokens", "dropped", "truncated", "skipped"]
    if are_prompts:
        names.remove("target_tokens")
    names += [name for name in ("equal", "copies", "leaked") if described[name]]
    return "  ".join(f"{key} {described[key]:,}" for key in names)


def _shortened(text: str, most: int = _SHOWN) -> str:
    if len(text) > most + 100:
        text = f"{text[: most // 2]} … {len(text) - most:,} more characters … {text[-most // 2 :]}"
    return printable(text)
