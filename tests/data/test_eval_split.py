"""`data.eval_fraction`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain_app import JobError, api
from raytrain_app.data.batching.sampler import eval_order, held_out
from raytrain_app.data.eval_split import _held_out_rows, split_off_eval
from tests.support.images import image_rows
from tests.support.jobs import job_dict, spec_of, write_rows


def contents(examples):
    return [(each.content(), *map(bytes, each.images)) for each in examples.take(range(len(examples)))]


@settings(max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 3)), min_size=2, max_size=30), st.integers(1, 29))
def test_the_split_equals_a_plain_loop_over_the_groups_of_copies(rows, count):
    texts = [text for text, _ in rows]
    order = eval_order(len(rows)).tolist()
    line = [texts[row] for row in order if texts.index(texts[row]) == row]
    last_of_source = {source: text for text in line for each, source in rows if each == text}
    free = [text for text in line if text not in last_of_source.values()]
    digests, sources = np.array(rows).T
    if not free:
        with pytest.raises(JobError, match="no row can be held out"):
            _held_out_rows(digests, [sources], count)
        return
    expected = []
    for text in free:
        if sum(map(texts.count, [*expected, text])) <= count:
            expected.append(text)
    expected = expected or [min(free, key=texts.count)]
    assert _held_out_rows(digests, [sources], count).tolist() == [text in expected for text in texts]


def test_copies_stay_together_across_sources_and_a_small_source_keeps_its_row(job_for, tmp_path):
    rows = [{"prompt": "Why?", "completion": f"Because of {number}."} for number in range(10)]
    job = job_for("llama", rows=rows * 2)
    lone = [write_rows(tmp_path / f"{number}.jsonl", [{"text": f"Alone {number}"}]) for number in range(6)]
    job["data"]["train"] = [job["data"]["train"], write_rows(tmp_path / "again.jsonl", rows), *lone]
    spec = spec_of(job, "data.eval_fraction=0.5")
    train, evaluated = (contents(pickle.loads(pickle.dumps(side))) for side in (spec.train, spec.eval))
    assert (len(train), len(evaluated)) == (18, 18) and not set(train) & set(evaluated)
    assert spec.train.rows_by_source() == (8, 4, 1, 1, 1, 1, 1, 1)

    shown = api.preview(job, ["data.eval_fraction=0.5"])
    assert [(each["rows"], each["examples"]) for each in shown["sources"][:3]] == [(8, 8), (4, 4), (1, 1)]
    assert [(each["rows"], each["examples"]) for each in shown["eval"]["sources"][:3]] == [(12, 12), (6, 6), (0, 0)]
    assert (shown["rows"], shown["eval"]["rows"]) == (18, 18)


def test_each_class_keeps_a_row_and_images_tell_rows_apart(tiny_base, tmp_path):
    rows = [row | {"label": f"rare {number}"} for number, row in enumerate(image_rows(tmp_path, 12))]
    rows[4:] = [row | {"label": "common"} for row in rows[4:]]
    job = job_dict(tmp_path, tiny_base("resnet"), rows + rows[4:]) | {"objective": "classify"}
    spec = spec_of(job, "data.eval_fraction=0.5")
    assert set(spec.train.classes()) == set(range(5)) and len(spec.eval) == 10
    assert not set(contents(spec.train)) & set(contents(spec.eval))


@pytest.mark.parametrize(("tokenisation", "copies"), [(3, 4), (4, 1)])
def test_a_stored_run_keeps_its_split_which_is_also_that_of_distinct_rows(job_for, tokenisation, copies):
    spec = spec_of(job_for("llama", rows=[{"text": f"Row {number % (20 // copies)}"} for number in range(20)]))
    vocabulary = replace(spec.source.vocabulary(None), tokenisation=tokenisation)
    sides = split_off_eval(spec.train, 0.25, vocabulary)
    expected = np.argsort(np.random.PCG64([0, 0, 1]).random_raw(20))[:5]
    assert sides["eval"].row_numbers().tolist() == sorted(expected) == np.flatnonzero(held_out(20, 0.25)).tolist()
