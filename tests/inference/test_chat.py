"""`raytrain chat` and `raytrain generate`."""

import json

from typer.testing import CliRunner

from raytrain_app.cli.main import app
from tests.inference.test_predict import asking, plain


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
    assert printed == [row | {"prediction": reply} for row, reply in zip(rows, replies, strict=True)]
