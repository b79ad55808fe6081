"""Tries every causal language model of the installed transformers: is it packed, unpacked or refused, and is it right?

    python -m benchmarks.families [MODEL_TYPE ...] [--output FILE] [--verdicts-only]

Each model gets its default config, which has a published model's size. Whatever raytrain would train is then compared
with the model's own forward pass again, on other weights and on much longer examples than those of the start-up test.
"""

import argparse
import copy
import json
import multiprocessing
import resource
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from raytrain_app.errors import JobError, first_line
from raytrain_app.model.kinds import kind_of
from raytrain_app.model.limits import position_limit
from raytrain_app.model.load.building import meta_model
from raytrain_app.model.loss.root import ModelWithLoss
from raytrain_app.model.verify import packing as probe
from raytrain_app.model.verify.narrowing import VOCABULARY, shallow
from raytrain_app.parallel.context import ContextParallelGroup

LENGTHS, SHARED = (150, 2, 67, 90), 40
# These default configs leave out a value that the model's own forward pass needs.
MISSING = {"deepseek_v2": {"num_experts_per_tok": 6}, "xmod": {"default_language": "en_XX"}}
TOLERANCE = 1e-4
SECONDS, MEMORY = 600, 8 << 30


def default_config(model_type: str) -> Any:
    """Returns the default config. An encoder, or half of an encoder-decoder, is made a decoder as its docs say."""
    config = transformers.AutoConfig.for_model(model_type)
    for name, value in (("is_decoder", True), ("is_encoder_decoder", False), ("causal", True)):
        if getattr(config, name, value) != value:
            setattr(config, name, value)
    for name, value in MISSING.get(model_type, {}).items():
        setattr(config, name, value)
    return config


def judge(model_type: str, verdicts_only: bool) -> dict[str, Any]:
    try:
        config = default_config(model_type)
        meta_model(default_config(model_type), False)
    except Exception as error:
        return {"verdict": "not built", "reason": first_line(error)}
    try:
        obstacle = probe.why_not_packable(config, False)
    except JobError as error:
        return {"verdict": "refused", "reason": str(error)}
    found: dict[str, Any] = {"verdict": "unpacked", "reason": str(obstacle)} if obstacle else {"verdict": "packed"}
    if verdicts_only:
        return found
    try:
        return found | compare(config, packed=not obstacle)
    except Exception as error:
        return found | {"not compared": first_line(error)}


def compare(config: Any, packed: bool) -> dict[str, float]:
    """Returns the relative `error` of raytrain's gradient, and the `noise` that rounding the weights would cause."""

    def distance(gradients: dict[str, torch.Tensor]) -> float:
        norm = torch.nn.utils.get_total_norm
        return float(norm([gradients[name] - expected[name] for name in expected]) / norm(expected.values()))

    def own_gradients(model: Any) -> dict[str, torch.Tensor]:
        return probe.gradients_of(model, sum(kind_of(model.config).own_loss(model, example) for example in examples))

    with probe.seeded_on_one_thread(1):
        try:
            model = probe.small_copy(shallow(config) or config, False)
        except probe.NoSmallCopyError:  # its first layers don't make a model
            model = probe.small_copy(config, False)
        random, limit = np.random.default_rng(1), position_limit(config).tokens
        rows = [random.integers(2, VOCABULARY // 2, min(length, limit), dtype=np.int32) for length in LENGTHS]
        rows[2][:SHARED] = rows[0][:SHARED]
        examples = list(map(kind_of(model.config).rows.example_class.synthetic, rows, rows))
        expected, rounded = own_gradients(model), copy.deepcopy(model)
        options = {"context": ContextParallelGroup(3, local_ranks=(0, 1, 2)), "share_prefixes": True} if packed else {}
        collate = kind_of(model.config).collator(model.config, torch.device("cpu"), packed, **options)
        root = ModelWithLoss(model, packed)
        packs = [examples] if packed else [[example] for example in examples]
        error = distance(probe.gradients_of(model, sum(root(collate(pack)) for pack in packs)))
        if error <= TOLERANCE:
            return {"error": error}
        for parameter in rounded.parameters():
            parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
        return {"error": error, "noise": distance(own_gradients(rounded))}


def _send(connection: Any, *arguments: Any) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    connection.send(judge(*arguments))


def judge_apart(model_type: str, verdicts_only: bool) -> dict[str, Any]:
    """Judges a model in a process of its own, so that running out of memory or time ends only that."""
    receiving, sending = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=_send, args=(sending, model_type, verdicts_only))
    start = time.perf_counter()
    process.start()
    sending.close()
    try:
        found = receiving.recv() if receiving.poll(SECONDS) else {"verdict": "failed", "reason": "out of time"}
    except EOFError:
        found = {"verdict": "failed", "reason": "its process died"}
    process.kill()
    process.join()
    return found | {"seconds": round(time.perf_counter() - start, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    parser.add_argument("--verdicts-only", action="store_true", help="leave out the second comparison")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    judge("gpt2", verdicts_only=True)  # imports what every fork needs
    results = {}
    for model_type in options.model_types:
        results[model_type] = judge_apart(model_type, options.verdicts_only)
        print(model_type, json.dumps(results[model_type]), flush=True)
    print(dict(Counter(found["verdict"] for found in results.values())))
    compared = {name: found for name, found in results.items() if "error" in found}
    wrong = [name for name, found in compared.items() if not found["error"] <= TOLERANCE + 3 * found.get("noise", 0)]
    print(f"{len(compared)} compared; wrong: {wrong}")
    if options.output:
        options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
