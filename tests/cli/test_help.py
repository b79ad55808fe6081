"""Each command's help shows flags as flags, and has examples that the command accepts."""

import re
import shlex

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from raytrain_app.cli.main import app
from tests.support.commands import load_as_typed, write_job

COMMANDS = get_command(app).commands
MINIMAL_JOB = {"model": {"path": "owner/model"}, "data": {"train": "train.jsonl", "eval": "eval.jsonl"}}


def help_of(*command):
    result = CliRunner().invoke(app, [*command, "--help"], prog_name="raytrain", terminal_width=78)
    assert result.exit_code == 0
    return result.output


def examples_in(text):
    """Returns the words of each example after `raytrain`, up to any pipe or redirection."""
    return [shlex.split(line) for line in re.findall(r"^    raytrain ([^|<>\n]+)", text, re.MULTILINE)]


def parse(example):
    """Returns the example's parameters without running it. An unknown flag or a missing argument raises."""
    name, *arguments = example
    return COMMANDS[name].make_context(name, arguments).params


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_examples_that_the_command_accepts(name, tmp_path):
    examples = examples_in(help_of(name))
    assert {example[0] for example in examples} == {name}
    for example in examples:
        parse(example)
        load_as_typed(write_job(tmp_path / "job.yaml", MINIMAL_JOB), example)


def test_an_example_with_an_unknown_flag_would_fail():
    with pytest.raises(Exception, match="No such option"):
        parse(["train", "job.yaml", "--follow"])


@pytest.mark.parametrize("name", COMMANDS)
def test_flags_take_no_value_and_no_python_type_is_shown(name):
    text = help_of(name)
    assert not re.search(r"<(bool|str|int|path|list)", text)
    for option in COMMANDS[name].params:
        if option.param_type_name == "option":
            value = "" if option.is_flag else f" {option.metavar}"
            assert re.search(re.escape(option.opts[0] + value) + r"(  |\n)", text)


def test_the_usage_line_shows_the_arguments_as_they_are_typed():
    assert help_of("train").startswith("Usage: raytrain train [OPTIONS] JOB [KEY=VALUE]...\n")


def test_the_main_help_has_examples_and_a_whole_summary_of_each_command():
    text = help_of()
    assert "<bool>" not in text
    assert [parse(example) for example in examples_in(text)]
    summaries = text.partition("Commands:\n")[2].splitlines()
    assert [line.split()[0] for line in summaries] == list(COMMANDS)
    assert [line for line in summaries if line.endswith("...")] == []
