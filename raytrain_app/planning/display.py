"""Formats a plan for the terminal."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from raytrain_app.config.tpus import shard_size
from raytrain_app.errors import counted, printable
from raytrain_app.parallel.layout import group_by_rank
from raytrain_app.planning.plan import InferenceNeeds, OnlineStep, Plan
from raytrain_app.reporting.amounts import duration, size

_BAR = 30  # characters, for the peak memory
_MOST_NODES = 4
_MOST_RANKS = 16


def format_plan(plan: Plan) -> str:
    sections = [
        _overview(plan),
        _layout(plan),
        _memory(plan),
        _inference("Sampling beside the training state", plan.online.sampling if plan.online else None),
        _inference(f"Generating in an evaluation{_despite_a_server(plan)}", plan.generation),
        _inference("Predicting with the export", plan.prediction),
        _pod(plan),
        _traffic(plan),
        _time(plan),
        _whether_it_fits(plan),
        plan.notes,
    ]
    return printable("\n\n".join(filter(None, map("\n".join, sections))))


def itemised(parts: dict[str, int]) -> str:
    """Lists the parts that take any bytes, as in `base model 15.0 GiB, export 15.0 GiB`."""
    return ", ".join(f"{name.replace('_', ' ')} {size(amount)}" for name, amount in parts.items() if amount)


def describe_change(change: dict[str, Any]) -> str:
    overrides = change["overrides"]
    if not change["changes_result"]:
        return shlex.join(overrides)
    method = "QLoRA" if "model.quantize=nf4" in overrides else "LoRA"
    return f"{shlex.join(overrides)} ({method}, which changes the result)"


def _overview(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    trained = "all" if plan.trained_parameters == plan.parameters else f"{plan.trained_parameters:,}"
    yield f"{plan.parameters:,} parameters, {trained} trained, in {settings['train.precision']}"
    steps = counted(plan.steps, "step") if plan.steps else "An unknown number of steps"
    noun = "micro-batch" if plan.micro_batches == 1 else "micro-batches"
    yield (
        f"{steps}, of {plan.micro_batches:.3g} {noun} "
        f"(micro_tokens {settings['train.micro_tokens']}, recompute {settings['train.recompute']})"
    )
    if plan.online:
        yield _online_step(plan.online)
    if settings["train.share_prefixes"]:
        yield "Prefixes that examples share are computed once"
    if settings["parallel.reshard"] == "step" and len(plan.shard_groups[0]) > 1:
        yield "Each worker holds the whole model through a step (reshard step)"
    yield f"A checkpoint takes {size(plan.checkpoint_bytes)}"


def _online_step(step: OnlineStep) -> str:
    where = "" if step.sampling else " on the server"
    reference = ", scores them with the reference" if step.has_reference else ""
    return (
        f"Each step samples {counted(step.prompts, 'prompt')} x {step.group_size} replies of up to "
        f"{counted(step.reply_tokens, 'token')}{where}{reference}, and makes {counted(step.updates, 'update')}"
    )


def _layout(plan: Plan) -> Iterator[str]:
    workers = plan.settings["parallel.workers"]
    where = f"{counted(workers, plan.settings['parallel.device'] + ' worker')} on {counted(len(plan.nodes), 'node')}"
    if plan.chips_per_worker:
        chips = plan.chips_per_worker * workers
        in_group = shard_size(plan.settings["parallel.shard"], chips, workers)
        yield f"{where}, with {counted(chips, 'chip')} in all: replicas {chips // in_group} x shards {in_group}"
        return
    yield f"{where}: {plan.layout().describe()}"
    rows: dict[str, Sequence[int] | Mapping[int, int]] = {"rank": range(workers)}
    for name, groups in plan.groups_by_name().items():
        rows[name] = group_by_rank(groups)
    for node in _elided(range(len(plan.nodes)), _MOST_NODES):
        if node is None:
            yield "  ..."
            continue
        for at, (name, values) in enumerate(rows.items()):
            cells = ("..." if rank is None else values[rank] for rank in _elided(plan.nodes[node], _MOST_RANKS))
            cells_text = "".join(f"{cell:>{len(str(workers)) + 2}}" for cell in cells)
            yield f"  {'' if at else f'node {node}':10}{name:14}{cells_text}"


def _elided(items: Sequence[int], most: int) -> Sequence[int | None]:
    return items if len(items) <= most else [*items[: most - 2], None, items[-1]]


def _memory(plan: Plan) -> Iterator[str]:
    yield f"Memory per {'chip' if plan.chips_per_worker else 'worker'}"
    for name, amount in (plan.memory_bytes | {"peak": plan.peak_memory_bytes}).items():
        if amount:
            bar = "#" * round(_BAR * amount / plan.peak_memory_bytes)
            note = "  (only on each node's first worker)" if name == "reward_model" else ""
            if name == "peak" and not plan.chips_per_worker:
                note = "  (the parts don't all peak at once)"
            yield f"  {name.replace('_', ' '):18}{size(amount):>10}  {bar}{note}".rstrip()
    if plan.host_memory_bytes:
        yield f"  {'in CPU memory':18}{size(plan.host_memory_bytes):>10}"


def _despite_a_server(plan: Plan) -> str:
    return ", which does not use the server," if plan.online and not plan.online.sampling else ""


def _inference(title: str, needs: InferenceNeeds | None) -> Iterator[str]:
    if needs is None:
        return
    verdict = {None: "", True: ", which fits", False: ", which does not fit"}[needs.fits]
    yield f"{title} takes {size(needs.peak_memory_bytes)} per worker on {counted(needs.workers, 'worker')}{verdict}"
    yield f"  {itemised(needs.memory_bytes)}"
    if needs.replies:
        yield f"  {needs.replies:,} of the longest replies at once"
    if not needs.gathers_once:
        yield "  There is no room to keep the weights gathered, so it is much slower."


def _pod(plan: Plan) -> Iterator[str]:
    if plan.pod is None:
        return
    yield f"Needs of a pod or node with {counted(plan.pod.workers, 'worker')}"
    for name, parts in (("CPU memory", plan.pod.memory), ("disk", plan.pod.disk)):
        yield f"  {name:18}{size(sum(parts.values())):>10}  ({itemised(parts)})"
    yield f"  {'time to stop':18}{f'{plan.pod.grace_seconds:,} s':>10}"


def _traffic(plan: Plan) -> Iterator[str]:
    sent = {name: amounts for name, amounts in plan.sent_bytes.items() if any(amounts.values())}
    if sent:
        yield f"{'Sent per worker and step':26}{'within nodes':>14}{'across nodes':>14}"
    for name, amounts in sent.items():
        yield f"  {name.replace('_', ' '):24}{size(amounts['within_nodes']):>14}{size(amounts['across_nodes']):>14}"


def _time(plan: Plan) -> Iterator[str]:
    if plan.seconds is not None:
        yield f"The steps should take about {duration(plan.seconds)}."
    yield plan.seconds_basis


def _whether_it_fits(plan: Plan) -> Iterator[str]:
    if plan.device_room_bytes is None:
        yield "To see whether it fits, add --device with a GPU's name or a size."
        return
    room = f"{plan.device}, which has room for {size(plan.device_room_bytes)}"
    if plan.fits:
        host = ""
        if plan.pod and plan.settings["parallel.device"] != "cpu":
            host = f", if each node also has {size(plan.pod.memory_bytes)} of CPU memory"
        yield f"It fits {room}{host}."
        return
    advice = "These would:" if plan.changes else "Try a larger device, or shorter examples."
    yield f"It does not fit {room}. {advice}"
    for change in plan.changes:
        yield f"  {size(change['peak_memory_bytes']):>10}  {describe_change(change)}"
