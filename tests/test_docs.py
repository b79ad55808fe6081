"""The manual's job files load, its links resolve, and it lists every key.

The first line of each YAML block in the manual says what the block is:

    # NAME.yaml             a whole job file, which is loaded as it is
    # Part of a job file    some keys, which are loaded on top of a minimal job
    # Not a job file        other YAML, which only has to parse

A YAML block with any other first line fails, and so does a code block that names no language.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from raytrain_app import load_job
from raytrain_app.config.keys import all_keys
from raytrain_app.config.schema.data import SourceSection
from tests.support.commands import load_as_typed

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("CONTRIBUTING.md"),
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "jobs/README.md",
    ROOT / "kuberay/README.md",
]
MINIMAL_JOB = {"model": {"path": "owner/model"}, "data": {"train": "train.jsonl"}}

CODE_BLOCK = re.compile(r"^ *```(?P<language>[^\n]*)\n(?P<text>.*?)^ *```$", re.MULTILINE | re.DOTALL)
WHOLE_JOB = re.compile(r"# ([\w-]+\.yaml)")
COMMAND_WITH_A_JOB = re.compile(
    r"raytrain(?:_app)? (train|sweep|check|data|plan|submit|manifest) (\S+\.yaml)([^|>\n]*)"
)


@dataclass(frozen=True)
class CodeBlock:
    page: Path
    line: int
    language: str
    text: str

    @property
    def first_line(self) -> str:
        return self.text.partition("\n")[0].strip()

    def __str__(self) -> str:
        return f"{page_name(self.page)}:{self.line}"


def page_name(page):
    return str(page.relative_to(ROOT))


def code_blocks(page):
    text = page.read_text(encoding="utf-8")
    for match in CODE_BLOCK.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        yield CodeBlock(page, line, match["language"].strip().lower(), match["text"])


def prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merged(base.get(key), value) for key, value in changes.items()}


def save_job(block, folder):
    path = folder / WHOLE_JOB.fullmatch(block.first_line)[1]
    path.write_text(block.text, encoding="utf-8")
    return path


BLOCKS = [block for page in PAGES for block in code_blocks(page)]
YAML_BLOCKS = [block for block in BLOCKS if block.language in ("yaml", "yml")]


def test_every_code_block_is_found_and_names_its_language():
    fences = sum(page.read_text(encoding="utf-8").count("```") for page in PAGES)
    assert fences == 2 * len(BLOCKS)
    assert [str(block) for block in BLOCKS if not block.language] == []


@pytest.mark.parametrize("block", YAML_BLOCKS, ids=str)
def test_a_yaml_block_loads(block, tmp_path):
    if WHOLE_JOB.fullmatch(block.first_line):
        load_job(save_job(block, tmp_path))
    elif block.first_line.startswith("# Part of a job file"):
        load_job(merged(MINIMAL_JOB, yaml.safe_load(block.text)))
    elif block.first_line.startswith("# Not a job file"):
        list(yaml.safe_load_all(block.text))
    else:
        pytest.fail(f"{block}: start the block with '# NAME.yaml', '# Part of a job file' or '# Not a job file'.")


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_commands_job_files_load_with_their_overrides(page, tmp_path):
    """A command names a job file that its own page shows, or one in the repository."""
    blocks = list(code_blocks(page))
    shown = [save_job(block, tmp_path) for block in blocks if WHOLE_JOB.fullmatch(block.first_line)]
    shell = "\n".join(block.text for block in blocks if block.language == "sh")
    for command, name, arguments in COMMAND_WITH_A_JOB.findall(shell):
        path = tmp_path / name if tmp_path / name in shown else ROOT / name
        words = shlex.split(arguments, comments=True)
        load_as_typed(path, [command, *words])


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_relative_links_and_their_anchors_resolve(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    broken = []
    for link in re.findall(r"\]\(([^)]+)\)", without_code):
        if "://" in link:
            continue
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_every_key_is_in_the_manual():
    job_page = (ROOT / "docs/job-file.md").read_text(encoding="utf-8")
    sources_page = (ROOT / "docs/sources.md").read_text(encoding="utf-8")
    keys = [".".join(path) for path in all_keys() if path[:-1] not in (("data", "train"), ("data", "eval"))]
    assert [key for key in keys if f"`{key}`" not in job_page] == []
    assert [key for key in SourceSection.model_fields if f"| `{key}` |" not in sources_page] == []


def test_every_example_job_is_listed():
    listing = (ROOT / "jobs/README.md").read_text(encoding="utf-8")
    assert [path.name for path in ROOT.glob("jobs/*.yaml") if f"`{path.name}`" not in listing] == []


def test_only_two_pages_say_what_has_never_run_on_a_gpu():
    """The statement must be easy to find and to update after the first run on a GPU."""
    statement = re.compile(r"\bnever\b[^.|]*\b(on|with)\s+a\s+GPU\b")
    assert [page_name(page) for page in PAGES if statement.search(prose(page))] == ["README.md", "docs/gpus.md"]
