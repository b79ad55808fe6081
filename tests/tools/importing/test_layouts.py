"""The rows of an imported job read as they do in the other trainer.

Each expected text is what the code of Axolotl 0.19.0 or of LLaMA-Factory 0.9.5 builds from the row.
"""

import pytest

from raytrain_app.data.formats.forms import PromptCompletion, forms_by_source
from raytrain_app.data.formats.preferences import read_pair, read_reply
from raytrain_app.data.rows import Cells
from raytrain_app.tools.importing.translation import UNSUPPORTED
from tests.support.importing import AXOLOTL, LLAMA_FACTORY, imported
from tests.support.jobs import spec_of, write_rows

FIELDS = {"field_instruction": "task", "field_input": "passage", "field_output": "answer", "field_system": "persona"}
FORMATS = {
    "system_prompt": "Be {brief}.",
    "system_format": "<<{system}>>\n",
    "format": "Q {{1}}: {instruction}\nC: {input}\nA: ",
    "no_input_format": "Q: {instruction}\nA: ",
}
ASKED = {"role": "user", "content": "q?"}
GOOD = {"role": "assistant", "content": "good"}
BAD = {"role": "assistant", "content": "bad"}


def axolotl(kind, rl=None, **keys):
    return AXOLOTL | {"rl": rl, "micro_batch_size": 2, "datasets": [{"path": "rows.jsonl", "type": kind, **keys}]}


def texts(content):
    """The system prompt, if there is one, and each turn."""
    if isinstance(content, PromptCompletion):
        return [*filter(None, [content.system]), content.prompt, content.completion]
    return [content] if isinstance(content, str) else [message["content"] for message in content.messages]


def read(job, row):
    ((_, forms),) = forms_by_source(job.data, "data.train", job.data.train)
    columns = forms.to_read(row)
    kind = job.objective_settings.rows
    if kind == "pairs":
        return [texts(reply) for reply in read_pair(forms, Cells(columns))[1]]
    return texts(forms.read(columns)[1] if kind == "replies" else read_reply(forms, Cells(columns))[1])


@pytest.mark.parametrize(
    ("config", "row", "expected"),
    [
        (axolotl(FIELDS), {"persona": "S.", "task": "q?", "passage": "p.", "answer": "a"}, ["S.q? p. ", "a"]),
        (axolotl(FIELDS), {"persona": "", "task": "q?", "passage": "", "answer": "a", "system": "x"}, ["q? ", "a"]),
        (
            axolotl(FORMATS),
            {"instruction": "q?", "input": "p", "output": "a"},
            ["<<Be {brief}.>>\nQ {1}: q?\nC: p\nA: ", "a"],
        ),
        (axolotl(FORMATS), {"instruction": "q?", "output": "a", "system": "S."}, ["<<S.>>\nQ: q?\nA: ", "a"]),
        (axolotl("chat_template"), {"messages": [ASKED, GOOD], "system": "S."}, ["S.", "q?", "good"]),
        (axolotl("completion", field="body"), {"body": "words", "input": "x"}, ["words"]),
        (
            axolotl("chatml.intel", "dpo"),
            {"system": "S.", "question": "q?", "prompt": "x", "chosen": "good", "rejected": "bad"},
            [["S.", "q?", "good"], ["S.", "q?", "bad"]],
        ),
        (
            axolotl("chatml.argilla_chat", "dpo"),
            {"system": "x", "chosen": [ASKED, GOOD, ASKED, BAD], "rejected": [ASKED, BAD]},
            [["q?", "good"], ["q?", "bad"]],
        ),
        (
            axolotl({"field_prompt": "q", "prompt_format": "{system}|{prompt}", "chosen_format": "{chosen}!"}, "dpo"),
            {"system": "S", "q": "q?", "chosen": "good", "rejected": "bad"},
            [["S|q?", "good!"], ["S|q?", "bad"]],
        ),
        (axolotl("chatml.argilla_chat", "kto"), {"completion": [ASKED, GOOD], "label": True}, ["q?", "good"]),
    ],
)
def test_axolotls_types(tmp_path, config, row, expected):
    job, headings = imported(tmp_path, config)
    assert read(job, row) == expected and UNSUPPORTED not in headings.values()


@pytest.mark.parametrize(
    ("stage", "entry", "row", "expected"),
    [
        ("sft", {}, {"instruction": "q?", "input": "p", "output": "a", "system": "x"}, ["q?\np", "a"]),
        ("sft", {}, {"instruction": "q?", "input": "", "output": "a", "history": [["x", "y"]]}, ["q?", "a"]),
        (
            "sft",
            {"columns": {"prompt": "q", "response": "a", "system": "system_prompt"}},
            {"q": "q?", "a": "a", "system_prompt": "S.", "input": "x"},
            ["S.", "q?", "a"],
        ),
        (
            "sft",
            {"formatting": "sharegpt", "columns": {"messages": "log"}},
            {"log": [{"from": "human", "value": "q?"}, {"from": "gpt", "value": "a"}], "system": "x"},
            ["q?", "a"],
        ),
        (
            "dpo",
            {"ranking": True, "columns": {"prompt": "q", "query": "more", "chosen": "up", "rejected": "down"}},
            {"q": "q?", "more": "p", "up": "good", "down": "bad"},
            [["q?\np", "good"], ["q?\np", "bad"]],
        ),
        ("pt", {"columns": {"prompt": "body"}}, {"body": "words"}, ["words"]),
    ],
)
def test_llama_factorys_formats(tmp_path, stage, entry, row, expected):
    job, headings = imported(tmp_path, LLAMA_FACTORY | {"stage": stage}, entry)
    assert read(job, row) == expected and UNSUPPORTED not in headings.values()


def in_parts(message, weight):
    return message | {"content": [{"type": "text", "value": message["content"]}], "loss_weight": weight}


@pytest.mark.parametrize(
    ("config", "row", "examples"),
    [
        (axolotl(FIELDS), {"persona": "a clerk", "task": "when?", "passage": "at nine", "answer": "nine"}, 1),
        (
            axolotl("chatml.argilla", "dpo"),
            {"instruction": "how late?", "chosen_response": "ten minutes", "rejected_response": "no idea"},
            2,
        ),
        (axolotl("chatml.argilla", "kto"), {"system": "a", "instruction": "q?", "completion": "b", "label": True}, 1),
        (axolotl("llama3.intel", "kto"), {"question": "q?", "completion": "b", "label": False}, 1),
        (
            LLAMA_FACTORY | {"stage": "dpo"},
            {
                "chosen_messages": [in_parts(ASKED, 0.0), in_parts(GOOD, 1.0)],
                "rejected_messages": [in_parts(ASKED, 0.0), in_parts(BAD, 1.0)],
            },
            2,
        ),
    ],
)
def test_the_job_is_accepted_with_every_column_accounted_for(tiny, tmp_path, monkeypatch, config, row, examples):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [row])
    job, _ = imported(tmp_path, config, {"ranking": True})
    assert len(spec_of(job, f"model.path={tiny('llama')}", f"storage={tmp_path}/runs").train) == examples
