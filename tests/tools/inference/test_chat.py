"""`raytrain chat` and `raytrain generate`."""

import json

import pytest
from typer.testing import CliRunner

from raytrain_app import JobError
from raytrain_app.cli.main import app
from tests.support.jobs import job_dict, train_on
from tests.support.templates import TOOLS
from tests.tools.inference.test_predict import asking, plain


def run(*arguments, lines):
    done = CliRunner().invoke(
        app, list(map(str, arguments)), "".join(f"{line}\n" for line in lines), catch_exceptions=False
    )
    return done.stdout.splitlines()


def test_a_chat_remembers_until_it_is_cleared(fitted):
    said = run(
        "chat", fitted, "--max-new-tokens=16", lines=["sky?", "who asks?", "/clear", "who asks?", "/exit", "sky?"]
    )
    assert [line.strip() for line in said] == ["blue", "you again", "the user"]


def test_generate_reads_a_json_line_as_a_row_and_other_json_as_text(fitted):
    history = asking("Q: sky?", "blue", "Q: who asks?")
    lines = ["sky?", json.dumps({"id": 7, "q": "who asks?"}), json.dumps(history), '{"other": 1}']
    replies = ["blue", "the user", *plain(fitted, [history, asking('Q: {"other": 1}')])]
    rows = [{"prompt": "sky?"}, {"id": 7, "q": "who asks?"}, {"messages": history}, {"prompt": '{"other": 1}'}]
    printed = list(map(json.loads, run("generate", fitted, "--json", lines=lines)))
    columns = [{"prediction": reply, "prediction_finish": "stop"} for reply in replies]
    assert printed == [row | added for row, added in zip(rows, columns, strict=True)]


def test_tools_are_refused_under_a_template_that_drops_them(fitted, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    with pytest.raises(JobError, match=r"--tools: the chat template leaves out .*tool.*chatml"):
        run("chat", fitted, "--tools", tmp_path / "tools.json", lines=["sky?"])


def test_tools_are_refused_without_a_template(tiny, tmp_path):
    job = job_dict(tmp_path, tiny("gpt2"), [{"prompt": "sky?", "completion": "blue"}])
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    with pytest.raises(JobError, match="--tools: the model has no chat template"):
        run("chat", train_on(1, job).folder, "--tools", tmp_path / "tools.json", lines=["sky?"])
