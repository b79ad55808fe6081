"""Plain `generate` on an export gives the greedy replies that the run scored, whatever the base's settings ask for."""

import json
from pathlib import Path

import pytest
import transformers as tf

from tests.support import reference
from tests.support.jobs import job_dict, read_lines, train_on
from tests.support.models import save_model

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20}
PENALTY = {"repetition_penalty": 100.0, "no_repeat_ngram_size": 1}
SEARCH = {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "min_length": 6, "forced_bos_token_id": 9}
NEW_TOKENS = 8


@pytest.mark.parametrize(("family", "rules"), [("llama", PENALTY), ("bart", SEARCH)], ids=["penalty", "search"])
def test_a_greedy_request_gets_the_reply_that_was_scored(tmp_path, family, rules):
    base = Path(save_model(tmp_path / "base", family))
    file = base / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | SAMPLING | rules | {"_from_model_config": False}))
    job = job_dict(tmp_path, str(base), [{"prompt": "sky?", "completion": " blue blue blue blue"}])
    evaluation = [f"data.eval={job['data']['train']}", f"eval={{metrics: [exact_match], max_new_tokens: {NEW_TOKENS}}}"]
    run = train_on(1, job, *evaluation, "train.steps=30", "train.learning_rate=1e-2")

    (scored,) = read_lines(run.folder / "generations.jsonl")
    tokenizer, model = tf.AutoTokenizer.from_pretrained(run.folder / "model"), reference.load(run.folder / "model")
    prompt = tokenizer(scored["prompt"], return_tensors="pt").input_ids

    def reply(**settings):
        output = model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS, **settings)
        start = 1 if model.config.is_encoder_decoder else prompt.shape[1]
        return tokenizer.decode(output[0, start:], skip_special_tokens=True).strip()

    assert reply() == scored["text"]
    assert reply(**rules) != scored["text"]
    assert SAMPLING.items() <= json.loads((run.folder / "model/generation_config.json").read_text()).items()
