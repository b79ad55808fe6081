"""raytrain against TRL (for T5, Seq2SeqTrainer) at its best, in turn, on the same examples, model and cores.

It fails if their losses disagree. The first step of each run is not timed.
"""

import os
import statistics
import sys
import tempfile

import rivals
import torch
from cases import NAMES, job_of
from common import Timed, parser, timed_job
from memory_limit import watched

from raytrain_app import Job, load_job
from raytrain_app.data.batching.sampler import sampler_for
from raytrain_app.planning.choices import Hardware, choose_precision
from raytrain_app.planning.devices import has_fast_bf16
from raytrain_app.prepare.run import prepare_run
from raytrain_app.run.folder import RunFolder


def resolved(job: dict) -> tuple[Job, list[list[dict]], bool]:
    """As raytrain will resolve it here, with each step's rows, and whether the model is an encoder-decoder."""
    with tempfile.TemporaryDirectory() as folder:
        loaded = load_job({**job, "storage": folder})
        spec = prepare_run(loaded, RunFolder.of(loaded), lambda event: None)
    device, config = torch.device("cuda" if torch.cuda.is_available() else "cpu"), spec.source.config()
    precision = choose_precision(
        spec.job.train.precision, config, [Hardware("", 1, device.type, has_fast_bf16(device))]
    )
    job = spec.job.derived(train={"precision": precision}, parallel={"device": device.type})
    order = sampler_for(job, spec.train.rows_by_source())
    steps = [spec.train.take_rows(order.rows(step + 1)) for step in range(job.train.steps)]
    rows = [[{"input_ids": each.input_ids.tolist(), "labels": each.labels.tolist()} for each in step] for step in steps]
    return job, rows, config.is_encoder_decoder


def losses_agree(job: Job, ours: Timed, theirs: Timed) -> bool:
    """Adapters start from different random values, so with LoRA only the first loss is the same."""
    differences = [abs(one / other - 1) for one, other in zip(ours.losses, theirs.losses, strict=True)]
    worst = differences[0] if job.model.lora else max(differences)
    agree = worst < (1e-4 if job.train.precision == "fp32" else 2e-2)
    print(f"   losses {'agree' if agree else 'DISAGREE'}: {worst:.1e} apart", flush=True)
    return agree


def compare(name: str, args) -> bool:
    wanted = job_of(name, args.data, args.steps)
    job, steps, is_pair = resolved(wanted)
    print(f"== {name}: {job.parallel.device}, {job.train.precision}", flush=True)
    best = rivals.Setting(args.batch, args.padding_free)
    if not args.batch:
        best = rivals.in_a_new_process(rivals.sweep, job, steps[0], is_pair)
    agreed, ratios = [], []
    for _ in range(args.repeats):
        ours, private = watched(lambda: timed_job(wanted, *args.set))
        print(f"   raytrain: {ours}; private memory of all processes {private >> 20:,} MiB", flush=True)
        theirs, private = watched(lambda: rivals.in_a_new_process(rivals.train, job, steps, best))
        print(f"   rival, {best}: {theirs}; private memory {private >> 20:,} MiB", flush=True)
        ratios.append(ours.speed / theirs.speed)
        if not is_pair:
            agreed.append(losses_agree(job, ours, theirs))
    if is_pair and ratios:  # its dropout is on above, as it is for users
        plain = job.derived(model={"config": {"dropout_rate": 0.0}})
        ours = timed_job(wanted, *args.set, "model.config={dropout_rate: 0.0}", "train.steps=2")
        whole = rivals.Setting(job.train.batch_size)  # when it accumulates, it adds up the batches' mean losses
        agreed.append(losses_agree(job, ours, rivals.in_a_new_process(rivals.train, plain, steps[:2], whole)))
    if ratios:
        print(f"   ratio: median {statistics.median(ratios):.2f} of {[round(each, 2) for each in ratios]}", flush=True)
    return all(agreed)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="CASE", help=f"of {', '.join(NAMES)}; default: all")
    options.add_argument("--steps", type=int, default=3)
    options.add_argument("--repeats", type=int, default=3, help="0 only sweeps")
    options.add_argument("--batch", type=int, help="the rival's best, if a sweep has found it already")
    options.add_argument("--padding-free", action="store_true", help="with --batch")
    options.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for raytrain alone")
    args = options.parse_args()
    if unknown := set(args.names) - set(NAMES):
        options.error(f"no case is named {unknown.pop()}; use {', '.join(NAMES)}")
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # the rival would take them all
    agreed = [compare(name, args) for name in args.names or NAMES]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
