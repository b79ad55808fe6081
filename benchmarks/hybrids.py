"""A Qwen3.5 and a gpt-oss of about 100M parameters on GSM8K: raytrain against TRL at its best, in turn.

The weights are random, and the tokenizer is SmolLM2's. With --before, another checkout of raytrain runs as well.
It fails if the losses disagree. The first step of each run is not timed.
"""

import os
import statistics
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import rivals
import torch
import transformers as tf
from cases import job_of
from common import SMOL, Timed, parser, timed_job
from speed import losses_agree, resolved

_TOKENS = {"vocab_size": 49152, "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2}
# These keep the proportions of Qwen3.5-0.8B and gpt-oss-20b.
CONFIGS = {
    "qwen3.5": {"model_type": "qwen3_5_text", "hidden_size": 512, "intermediate_size": 1792, "num_hidden_layers": 16}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "tie_word_embeddings": True}
    | {"linear_num_key_heads": 8, "linear_num_value_heads": 8},
    "gpt-oss": {"model_type": "gpt_oss", "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 12}
    | {"num_attention_heads": 8, "num_key_value_heads": 1, "num_local_experts": 32, "router_aux_loss_coef": 0.0},
}


def write_model(name: str, folder: str) -> int:
    torch.manual_seed(0)
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(**CONFIGS[name], **_TOKENS))
    model.save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return model.num_parameters()


def timed_in(checkout: Path, job: dict) -> Timed:
    with chdir(checkout), patch.dict(os.environ, PYTHONPATH=str(checkout)):
        return timed_job(job)


def compare(name: str, folder: str, args) -> bool:
    parameters = write_model(name, folder)
    wanted = job_of("gsm8k", args.data.resolve(), args.steps) | {"model": {"path": folder}}
    job, steps, _ = resolved(wanted)
    print(f"== {name}: {parameters:,} parameters, {job.parallel.device}, {job.train.precision}", flush=True)
    best = rivals.Setting(args.batch)
    if not args.batch:
        best = rivals.in_a_new_process(rivals.sweep, job, steps[0], False)
    others = {f"TRL, {best}": lambda: rivals.in_a_new_process(rivals.train, job, steps, best)}
    if args.before:
        others["the other checkout"] = lambda: timed_in(args.before.resolve(), wanted)
    agreed, ratios = [], {other: [] for other in others}
    for _ in range(args.repeats):
        ours = timed_job(wanted)
        print(f"   raytrain: {ours}", flush=True)
        for other, run in others.items():
            theirs = run()
            print(f"   {other}: {theirs}", flush=True)
            ratios[other].append(round(ours.speed / theirs.speed, 2))
            agreed.append(losses_agree(job, ours, theirs))
    for other, found in ratios.items() if args.repeats else ():
        print(f"   against {other}: median {statistics.median(found):.2f} of {found}", flush=True)
    return all(agreed)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("names", nargs="*", metavar="MODEL", help=f"of {', '.join(CONFIGS)}; default: both")
    options.add_argument("--steps", type=int, default=3)
    options.add_argument("--repeats", type=int, default=3, help="0 only sweeps")
    options.add_argument("--batch", type=int, help="TRL's best, if a sweep has found it already")
    options.add_argument("--before", type=Path, help="a checkout of raytrain to compare with")
    args = options.parse_args()
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # TRL would take them all
    agreed = []
    for name in args.names or CONFIGS:
        with tempfile.TemporaryDirectory() as folder:
            agreed.append(compare(name, folder, args))
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
