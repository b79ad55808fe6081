"""The generator against `transformers`' `generate` and `generate_batch`, on GSM8K questions.

`natural` decodes greedily until each reply stops. `shared` draws 8 samples of 32 tokens for each question, after a
system prompt of three worked examples. Each side runs in a process of its own, in turn, after a short warm-up.
"""

import json
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from common import SMOL, parser
from transformers import AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig


@dataclass(frozen=True)
class Work:
    prompts: list[list[int]]  # one for each reply
    limit: int
    stop_id: int | None
    samples: bool


Generate = Callable[[Work], list[list[int]]]


def work_of(case: str, data: Path, questions: int | None) -> Work:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    train, test = (list(map(json.loads, (data / "gsm8k" / name).open())) for name in ("train.jsonl", "test.jsonl"))
    examples = "\n\n".join(f"Question: {row['question']}\nAnswer: {row['answer']}" for row in train[:3])
    system = [{"role": "system", "content": f"Solve each problem as these are solved.\n\n{examples}"}]

    def prompt(row: dict, before: list[dict]) -> list[int]:
        messages = [*before, {"role": "user", "content": row["question"]}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    if case == "natural":
        return Work([prompt(row, []) for row in test[: questions or 128]], 256, tokenizer.eos_token_id, False)
    return Work([prompt(row, system) for row in test[: questions or 2] for _ in range(8)], 32, None, True)


def ours(model: torch.nn.Module, batch_size: int | None) -> Generate:
    from raytrain_app.generation import GeneratorSettings, ReplyRequest
    from raytrain_app.generation.local import LocalGenerator
    from raytrain_app.model.kinds import kind_of
    from raytrain_app.model.loss.distribution import Decoding
    from raytrain_app.model.transforms.fast_layers import patch_layers

    root = kind_of(model.config).root(model, packed=True)
    patch_layers(model, model.device)

    def generate(work: Work) -> list[list[int]]:
        settings = GeneratorSettings([work.stop_id] if work.stop_id else [], True, batch_size)
        requests = [ReplyRequest(tuple(prompt), work.limit, (row,)) for row, prompt in enumerate(work.prompts)]
        replies = LocalGenerator(root, model.device, settings).generate(requests, Decoding(float(work.samples)))
        return [reply.tokens for reply in replies]

    return generate


def settings_of(model: torch.nn.Module, work: Work) -> GenerationConfig:
    model.generation_config = GenerationConfig()
    sampling = {"do_sample": True, "top_k": 0} if work.samples else {}
    return GenerationConfig(max_new_tokens=work.limit, eos_token_id=work.stop_id, pad_token_id=2, **sampling)


def until_stop(tokens: list[int], work: Work) -> list[int]:
    return tokens[: tokens.index(work.stop_id)] if work.stop_id in tokens else tokens


def padded(model: torch.nn.Module, batch_size: int) -> Generate:
    def generate(work: Work) -> list[list[int]]:
        replies = {}
        by_length = sorted(range(len(work.prompts)), key=lambda row: len(work.prompts[row]))
        for start in range(0, len(by_length), batch_size):
            rows = by_length[start : start + batch_size]
            prompts = [torch.tensor(work.prompts[row]) + 1 for row in rows]
            ids = torch.nn.utils.rnn.pad_sequence(prompts, True, padding_side="left").to(model.device)
            settings = settings_of(model, work)
            output = model.generate((ids - 1).clamp(min=0), attention_mask=ids > 0, generation_config=settings)
            replies |= zip(rows, output[:, ids.shape[1] :].tolist(), strict=True)
        return [until_stop(replies[row], work) for row in sorted(replies)]

    return generate


def continuous(model: torch.nn.Module, batch_size: int) -> Generate:
    def generate(work: Work) -> list[list[int]]:
        cache = ContinuousBatchingConfig(
            page_size=32, num_blocks=2048, max_batch_tokens=512, max_requests_per_batch=batch_size
        )
        settings = settings_of(model, work)
        settings.eos_token_id = work.stop_id or -1
        outputs = model.generate_batch(work.prompts, settings, cache)
        return [until_stop(output.generated_tokens, work) for output in outputs.values()]

    return generate


SIDES = {"raytrain": ours, "generate": padded, "generate_batch": continuous}


def timed(side: str, batch_size: int | None, work: Work) -> tuple[float, int, list[list[int]]]:
    """Returns the seconds, the peak memory in MiB, and the replies."""
    on_gpu = torch.cuda.is_available()
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16 if on_gpu else torch.float32)
    generate = SIDES[side](model.to("cuda" if on_gpu else "cpu").eval(), batch_size)
    generate(replace(work, prompts=[prompt[-20:] for prompt in work.prompts[:2]], limit=3))
    start = time.perf_counter()
    replies = generate(work)
    seconds = time.perf_counter() - start
    peak = torch.cuda.max_memory_allocated() >> 10 if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak >> 10, replies


def main() -> None:
    options = parser(__doc__)
    options.add_argument("case", choices=["natural", "shared"])
    options.add_argument("--questions", type=int)
    options.add_argument("--repeats", type=int, default=3)
    options.add_argument("--generate", type=int, nargs="*", default=[16, 32, 64], help="its batch sizes")
    options.add_argument("--generate-batch", type=int, nargs="*", default=[16], help="its batch sizes")
    args = options.parse_args()
    work = work_of(args.case, args.data, args.questions)
    sides = [("raytrain", None), *(("generate", size) for size in args.generate)]
    sides += [("generate_batch", size) for size in args.generate_batch]
    speeds: dict[tuple[str, int | None], list[float]] = {side: [] for side in sides}
    for _ in range(args.repeats):
        our_replies = None
        for side in sides:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak, replies = pool.submit(timed, *side, work).result()
            our_replies = our_replies or replies
            tokens = sum(map(len, replies))
            speeds[side].append(tokens / seconds)
            same = "" if work.samples else f", {sum(reply in our_replies for reply in replies)} replies as ours"
            print(f"{side}: {tokens:,} tokens in {seconds:.1f} s, {peak:,} MiB{same}", flush=True)
    ours_median = statistics.median(speeds[sides[0]])
    for side, measured in speeds.items():
        median = statistics.median(measured)
        print(f"== {side}: median {median:.1f} tokens/s; raytrain is {ours_median / median:.2f} times as fast")


if __name__ == "__main__":
    main()
