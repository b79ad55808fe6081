"""Conditions in column templates."""

import pytest

from raytrain_app import JobError
from raytrain_app.data.formats.templates import Template


@pytest.mark.parametrize(
    ("row", "text"),
    [({"q": "a", "c": "b"}, "{a} on b."), ({"q": "a", "c": None}, "a alone."), ({"q": "a"}, "a alone.")],
)
def test_a_condition_chooses_by_whether_a_cell_is_filled(row, text):
    template = Template("data.prompt", "{if c}{{{q}}} on {c}{else}{q} alone{end if}.")
    assert template.fill(row) == text and (template.fields, template.columns) == (["q"], ["q", "c"])


def test_without_an_end_the_words_of_a_condition_are_columns():
    assert Template("data.prompt", "{if so} {else}").fill({"if so": "a", "else": "b"}) == "a b"


@pytest.mark.parametrize(
    "text", ["a{end if}", "{if a}{if b}{end if}{end if}", "{if a}{end if}{if b}", "{if a}{else}{else}{end if}"]
)
def test_a_misplaced_condition_is_refused(text):
    with pytest.raises(JobError, match=r"data.prompt: .*write \{if column\}"):
        Template("data.prompt", text)
