"""An export's tokenizer and template, as plain `transformers` and `tokenizers` read them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import transformers as tf
from tokenizers import Tokenizer

from raytrain_app import load_job
from raytrain_app.model.kinds.choice import source_of
from raytrain_app.training.export.companions import write_companions
from tests.support import templates
from tests.support.encoding import served
from tests.support.hub_tokenizers import SMOL, save_model_with_tokenizer_of
from tests.support.images import load_vision_language
from tests.support.jobs import LORA, job_dict, train_on
from tests.support.templates import TOOLS, assistant, user

# It has everything that could end a Jinja string, tag or block, or be mistaken for a part of the template.
SYSTEM = "It's \"{{ 7 * 7 }}\" {% endif %} {# \\n \\ %}\n\tcafé 🙂 strftime_now('%Y') <think> 'developer'"
DIGITS = "   12.5\n\n  7"


def exported(base, folder, model=None, tokenisation=None, **data):
    """Writes what a run with these settings would export beside its weights, and returns the tokenizer of training."""
    job = load_job({"model": {"path": str(base), **(model or {})}, "data": {"train": "rows.jsonl", **data}})
    source = source_of(job)[0]
    source = replace(source, tokenisation=tokenisation or source.tokenisation)
    folder.mkdir()
    write_companions(folder, source, job.data, ())
    for name in ("config.json", "model.safetensors"):
        shutil.copy(Path(base, name), folder)
    return source.tokenizer()


def prompt(folder, messages, **options):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)


def system(text):
    return {"role": "system", "content": text}


def changed_files(base, folder):
    before, after = ({file.name: file.read_bytes() for file in Path(each).iterdir()} for each in (base, folder))
    return {name for name in after if after[name] != before.get(name)} - {"generation_config.json"}


def read_json(path):
    return json.loads(Path(path).read_bytes())


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    return Path(save_model_with_tokenizer_of(SMOL, tmp_path_factory.mktemp("smol"), "llama", vocab_size=49152))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    ids = {"vocab_size": 50257, "pad_token_id": None, "bos_token_id": 50256, "eos_token_id": 50256}
    return save_model_with_tokenizer_of("distilbert/distilgpt2", tmp_path_factory.mktemp("gpt2"), "gpt2", **ids)


@pytest.mark.parametrize("name", ["chatml", "qwen3", "llama3_1", "gemma3", "gptoss"])
def test_a_request_with_no_system_prompt_gets_that_of_training(tmp_path, name):
    base = templates.save_model_for(tmp_path / "base", name.replace("chatml", "qwen3"))
    data = {"system": SYSTEM} | ({"chat_template": "chatml"} if name == "chatml" else {})
    tokenizer = exported(base, tmp_path / "export", **data)
    stops = templates.stops_of(name)

    for tools in [None] if name == "gemma3" else [None, TOOLS]:
        row = {"messages": [user("Deep?"), assistant("Very")], "tools": tools}
        ((trained, _),) = served(row, tokenizer, stops=stops, **data)
        assert SYSTEM in trained
        assert prompt(tmp_path / "export", [user("Deep?")], tools=tools) == trained
        assert served(row, tf.AutoTokenizer.from_pretrained(tmp_path / "export"), stops=stops)[0][0] == trained
    own = prompt(tmp_path / "export", [system("Be loud."), user("Deep?")])
    assert "Be loud." in own and "café" not in own


def test_the_built_in_template_reads_content_parts(tiny, tmp_path):
    exported(tiny("llama"), tmp_path / "export", system="Be brief.", chat_template="chatml")
    parts = [{"type": "text", "text": "De"}, {"type": "text", "text": "ep?"}]
    assert prompt(tmp_path / "export", [user(parts)]) == (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nDeep?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "Deep?\n\nYou can call" in prompt(tmp_path / "export", [system(parts), user("a")], tools=TOOLS)


@pytest.mark.parametrize("vision", ["frozen", "none"])
def test_a_processor_gets_the_system_prompt(tiny_with_eyes, tmp_path, vision):
    base = tiny_with_eyes("smolvlm")
    exported(base, tmp_path / "export", {"vision": vision}, system="Be brief.")
    question = user([{"type": "image"}, {"type": "text", "text": "Deep?"}])
    whole = [system([{"type": "text", "text": "Be brief."}]), question]
    before, after = (load_vision_language(folder)[1] for folder in (base, tmp_path / "export"))
    assert after.apply_chat_template([question]) == before.apply_chat_template(whole)


@pytest.mark.parametrize(("data", "expected"), [({}, SYSTEM), ({"system": "Be loud."}, "Be loud.")])
def test_a_run_from_an_export_keeps_or_replaces_its_system_prompt(tiny, tmp_path, data, expected):
    exported(tiny("llama"), tmp_path / "first", system=SYSTEM)
    exported(tmp_path / "first", tmp_path / "second", **data)
    assert prompt(tmp_path / "second", [user("a")]) == prompt(tiny("llama"), [system(expected), user("a")])
    assert (tmp_path / "second/chat_template.jinja").read_text().count("set messages") == 1


def test_an_empty_system_prompt_takes_an_exports_default_away(tiny, tmp_path):
    exported(tiny("llama"), tmp_path / "first", system=SYSTEM)
    exported(tmp_path / "first", tmp_path / "second", system="")
    assert prompt(tmp_path / "second", [user("a")]) == prompt(tiny("llama"), [user("a")])


def test_sources_with_different_system_prompts_leave_no_default(tiny, tmp_path):
    sources = [{"path": "a.jsonl", "system": "Be loud."}, "b.jsonl"]
    exported(tiny("llama"), tmp_path / "export", train=sources, system="Be brief.")
    assert changed_files(tiny("llama"), tmp_path / "export") == set()


def test_only_what_the_model_needs_is_copied_from_the_bases_folder(tiny, tmp_path):
    base = Path(shutil.copytree(tiny("llama"), tmp_path / "base"))
    usual = {file.name for file in base.iterdir()}
    auto_map = {"AutoModel": "own.Model", "AutoModelForMaskedLM": "owner/other--train.Model"}
    (base / "config.json").write_text(json.dumps(read_json(base / "config.json") | {"auto_map": auto_map}))
    code = {"own.py": "from .layers import A", "layers.py": "from . import own, ops", "ops.py": "open('own.model')"}
    needed = code | {"own.model": ""}
    private = dict.fromkeys(["train.py", "tokenizer_training.py", "vocab_notes.txt", "churn.model"], "private")
    for name, text in (needed | private).items():
        (base / name).write_text(text)
    exported(base, tmp_path / "out")
    assert {file.name for file in (tmp_path / "out").iterdir()} - usual - {"chat_template.jinja"} == needed.keys()


def test_files_that_the_run_did_not_change_keep_their_bytes(gpt2, tmp_path):
    exported(gpt2, tmp_path / "export")
    assert changed_files(gpt2, tmp_path / "export") == set()


@pytest.mark.parametrize("tokenisation", [2, 3])
def test_a_server_gives_the_ids_of_training(smol, tmp_path, tokenisation):
    trained = exported(smol, tmp_path / "export", tokenisation=tokenisation)(DIGITS).input_ids
    assert tf.AutoProcessor.from_pretrained(tmp_path / "export")(DIGITS).input_ids == trained
    assert changed_files(smol, tmp_path / "export") == ({"tokenizer_config.json"} if tokenisation == 3 else set())
    by_file = Tokenizer.from_file(str(tmp_path / "export/tokenizer.json")).encode(DIGITS).ids
    assert (by_file == trained) == (tokenisation == 3)


def test_added_tokens_go_into_the_bases_own_files(smol, tmp_path):
    folder, text = tmp_path / "export", f"<b> <a>{DIGITS}<|im_end|>"
    trained = exported(smol, folder, {"add_tokens": ["<a>", "<|im_end|>", "<b>"]})(text).input_ids
    assert (trained[0], trained[2], trained[-1]) == (49153, 49152, 2)
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids == trained
    assert tf.AutoTokenizer.from_pretrained(folder)(text).input_ids == trained

    assert changed_files(smol, folder) == {"tokenizer.json", "tokenizer_config.json", "added_tokens.json"}
    rules = read_json(folder / "tokenizer.json")
    assert rules | {"added_tokens": rules["added_tokens"][:-2]} == read_json(smol / "tokenizer.json")
    before, after = (read_json(each / "tokenizer_config.json") for each in (smol, folder))
    assert {key for key in before if before[key] != after[key]} == {"added_tokens_decoder", "tokenizer_class"}
    assert after["added_tokens_decoder"]["49153"]["content"] == "<b>"


@pytest.mark.cases(fast=1)
@pytest.mark.parametrize(("objective", "method"), [("classify", []), ("reward", [LORA])])
def test_a_gpt2_head_scores_texts_in_a_batch_as_it_does_alone(gpt2, tmp_path, objective, method):
    texts = ["the sky is blue at night", "red"]
    labelled = [{"text": text, "label": text[:3]} for text in texts]
    rows = labelled if objective == "classify" else [{"chosen": texts[0], "rejected": texts[1]}]
    run = train_on(1, job_dict(tmp_path, gpt2, rows), f"objective={objective}", "train.steps=1", *method)

    classify = tf.pipeline("text-classification", str(run.folder / "model"), function_to_apply="none")
    alone, together = ([each["score"] for each in classify(texts, batch_size=size)] for size in (1, 2))
    assert together == pytest.approx(alone, abs=1e-5) and alone[0] != pytest.approx(alone[1], abs=1e-3)
