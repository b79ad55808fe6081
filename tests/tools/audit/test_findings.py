"""Copies, conflicts and leaks, and the files that an audit writes."""

import csv
import json
import random

import openpyxl
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from raytrain_app import JobError, audit
from raytrain_app.cli.main import app
from raytrain_app.data.batching.sampler import held_out
from tests.support.classifiers import MULTI, REGRESSION, SINGLE
from tests.support.commands import write_job
from tests.support.jobs import job_dict, read_lines, spec_of, write_rows
from tests.support.online import grpo_job

SYSTEM = "You answer questions about the sky, and you are always brief, polite and right about every colour. " * 3


def sentence(seed, words=14):
    chance = random.Random(seed)
    return " ".join("".join(chance.choices("abcdefghijklmnop", k=5)) for _ in range(words))


def chats(count, first=0):
    return [{"prompt": sentence(at), "completion": sentence(-at - 1)} for at in range(first, first + count)]


def edited(row):
    return row | {"prompt": f"{row['prompt'].upper()}!", "completion": row["completion"].replace(" ", " x", 1)}


@pytest.fixture
def found(tiny, tmp_path):
    """Audits the rows without a model. Returns each column's findings, as line numbers by line number."""

    def run(rows, *overrides, held_out=None):
        job = job_dict(tmp_path, tiny("llama"), rows)
        if held_out:
            job["data"]["eval"] = write_rows(tmp_path / "eval.jsonl", held_out)
        settings = ["model.config.max_position_embeddings=2048", *overrides]
        run.summary = audit(job, settings, output=tmp_path / "out.jsonl", losses=False)
        written = read_lines(tmp_path / "out.jsonl")
        assert [{key: row[key] for key in given} for row, given in zip(written, rows, strict=True)] == rows
        assert [row["source_row"] for row in written] == [
            f"{job['data']['train']}, line {at + 1}" for at in range(len(rows))
        ]
        return [
            {at: int(row[column].split()[-1]) for at, row in enumerate(written, 1) if row[column]}
            for column in ("duplicate_of", "conflicts_with", "in_eval")
        ]

    return run


def test_exact_and_near_copies_conflicts_and_leaks_are_found_under_a_long_system_prompt(found):
    rows = chats(40)
    held_out = [*chats(5, 100), rows[7], edited(rows[8])]
    one_passage = [
        {"prompt": f"{sentence(200, 60)} {sentence(at, 2)}", "completion": sentence(at, 3)} for at in (201, 202)
    ]
    rows += [rows[0] | {"id": 9}, edited(rows[1]), rows[2] | {"completion": "no"}, rows[8], *one_passage]
    copies, conflicts, leaks = found(rows, f"data.system={json.dumps(SYSTEM)}", held_out=held_out)
    assert copies == {41: 1, 42: 2, 44: 9}
    assert conflicts == {3: 43, 43: 3}
    assert leaks == {8: 6, 9: 7, 44: 7}
    summary = found.summary
    assert (summary.exact_copies, summary.near_copies, summary.exact_leaks, summary.near_leaks) == (2, 1, 1, 2)


@pytest.mark.parametrize("objective", ["dpo", "reward"])
def test_pairs_conflict_only_if_the_same_replies_are_ranked_the_other_way(found, objective):
    rows = [{"prompt": sentence(at), "chosen": sentence(at + 50), "rejected": sentence(at + 99)} for at in range(12)]
    swapped = rows[0] | {"chosen": rows[0]["rejected"], "rejected": rows[0]["chosen"]}
    rows += [swapped, rows[1] | {"rejected": sentence(500)}, rows[2], rows[3] | {"chosen": f"{rows[3]['chosen']} ab"}]
    assert found(rows, f"objective={objective}") == [{15: 3, 16: 4}, {1: 13, 13: 1}, {}]


def test_the_same_reply_with_the_other_verdict_is_a_conflict_and_no_copy(found):
    rows = [row | {"label": True} for row in chats(3)]
    assert found([*rows, rows[1] | {"label": False}], "objective=kto") == [{}, {2: 4, 4: 2}, {}]


@pytest.mark.parametrize(
    ("kind", "labels"), [(SINGLE, ["a", "b"]), (MULTI, [["a"], ["a", "b"]]), (REGRESSION, [0.5, 1.5])]
)
def test_a_text_with_another_label_is_a_conflict_and_no_copy(found, kind, labels):
    rows = [{"text": sentence(at), "label": labels[at % 2]} for at in range(8)]
    rows += [rows[0] | {"label": labels[1]}, rows[1], rows[3] | {"text": f"{rows[3]['text']}s"}]
    assert found(rows, f"objective={{kind: classify, problem_type: {kind}}}") == [{10: 2, 11: 4}, {1: 9, 9: 1}, {}]


def test_one_problem_with_other_numbers_is_no_copy(found):
    twins = [{"prompt": f"{sentence(1)} {at}?", "completion": f"{sentence(2)} {2 * at}"} for at in (3, 4)]
    assert found([*chats(10, 10), *twins]) == [{}, {}, {}]


def test_documents_that_begin_alike_do_not_conflict(found):
    assert found([{"text": f"the {sentence(at)}"} for at in range(4)]) == [{}, {}, {}]


def test_a_near_copy_across_the_eval_fraction_is_a_leak(found):
    rows = chats(20)
    copies, _, leaks = found([*rows, *map(edited, rows)], "data.eval_fraction=0.25")
    assert copies == {at + 20: at for at in range(1, 21)}
    is_held_out = held_out(40, 0.25).tolist()
    twins = {at: (at + 20) % 40 for at in range(40)}
    assert leaks == {at + 1: twin + 1 for at, twin in twins.items() if is_held_out[twin] and not is_held_out[at]} != {}
    assert len(found(rows * 2, "data.eval_fraction=0.25")[0]) == 20


def test_prompts_conflict_by_their_answers_and_get_no_loss(tiny, tmp_path, capfd):
    rows = [{"prompt": "sky?", "completion": "blue"}] * 2 + [{"prompt": "sky?", "completion": "red"}]
    summary = audit(grpo_job(tmp_path, tiny("llama"), rows, rewards=["exact_match"]))
    assert (summary.exact_copies, summary.conflicts, summary.worst) == (1, 3, [])
    assert "no loss, since they have no replies" in capfd.readouterr().err


def test_prompts_differ_by_any_column_that_a_reward_function_is_given(tiny, tmp_path):
    job = grpo_job(tmp_path, tiny("llama"), [{"prompt": "Pick a number", "level": level} for level in (3, 7, 3)])
    job["data"]["eval"] = write_rows(
        tmp_path / "eval.jsonl", [{"prompt": "Pick a number", "level": at} for at in (7, 8)]
    )
    summary = audit(job)
    assert (summary.exact_copies, summary.near_copies, summary.exact_leaks, summary.near_leaks) == (1, 0, 1, 0)
    assert len(spec_of(job).eval) == 1


@pytest.fixture
def job(tiny, tmp_path):
    rows = [{"prompt": f"sky {at}?", "completion": "blue " * at + "red", "note": "=1+1"} for at in range(6)]
    job = job_dict(tmp_path, tiny("llama"), [*rows, rows[0], {"prompt": "no reply"}])
    job["data"] |= {"eval": write_rows(tmp_path / "eval.jsonl", [rows[1], *chats(1)]), "bad_rows": "skip"}
    return job


def test_every_format_has_every_row_and_the_cleaned_file_only_the_good_ones(job, tmp_path):
    audit(job, output=tmp_path / "all.jsonl")
    rows = read_lines(tmp_path / "all.jsonl")
    assert len(rows) == 8 and rows[7]["loss"] is None and rows[0]["loss"] == pytest.approx(rows[6]["loss"])
    for suffix in ("csv", "xlsx", "parquet"):
        audit(job, output=tmp_path / f"all.{suffix}")
    places = [row["source_row"] for row in rows]
    assert [row["source_row"] for row in csv.DictReader((tmp_path / "all.csv").open(encoding="utf-8-sig"))] == places
    assert pq.read_table(tmp_path / "all.parquet")["loss"].to_pylist() == [row["loss"] for row in rows]
    sheet = openpyxl.load_workbook(tmp_path / "all.xlsx").active
    assert (sheet["C2"].value, sheet["C2"].data_type, sheet.max_row) == ("=1+1", "s", 9)

    worst = max([0, 2, 3, 4, 5], key=lambda at: rows[at]["loss"])
    summary = audit(job, cleaned=tmp_path / "clean.jsonl", max_loss=rows[worst]["loss"] - 1e-6)
    given = read_lines(job["data"]["train"])
    assert read_lines(tmp_path / "clean.jsonl") == [given[at] for at in (0, 2, 3, 4, 5) if at != worst]
    assert (summary.cleaned_rows, summary.rows, summary.unused_rows) == (4, 7, 1)


def test_the_command_prints_the_worst_rows_as_text(job, tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"prompt": "sky?", "completion": "\x1b[2J blue"}] * 2)
    file = write_job(tmp_path / "job.yaml", job)
    printed = CliRunner().invoke(app, ["audit", file]).stdout
    assert "train.jsonl, line 2 repeats" in printed and "\\x1b[2J" in printed and "\x1b" not in printed
    assert json.loads(CliRunner().invoke(app, ["audit", file, "--json"]).stdout)["exact_copies"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output": "train.jsonl"}, "--output: .* is read as data.train"),
        ({"cleaned": "eval.jsonl"}, "--cleaned: .* is read as data.eval"),
        ({"cleaned": "mine.jsonl"}, "--cleaned: .* raytrain did not write it"),
        ({"cleaned": "clean.csv"}, "end its name in .jsonl or .parquet"),
        ({"output": "a.jsonl", "cleaned": "a.jsonl"}, "give each its own"),
        ({"max_loss": 1}, "add --cleaned FILE"),
        ({"cleaned": "a.jsonl", "max_loss": 1, "losses": False}, "these rows get no loss"),
    ],
)
def test_what_would_lose_a_file_or_go_unused_is_refused(job, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.jsonl").write_text("{}")
    with pytest.raises(JobError, match=message):
        audit(job, **options)


def test_a_column_of_the_users_is_never_replaced(job, tmp_path):
    write_rows(tmp_path / "train.jsonl", [row | {"source_row": "Paris"} for row in chats(2)])
    with pytest.raises(JobError, match="line 1: there is a column source_row already"):
        audit(job, output=tmp_path / "out.jsonl", losses=False)
