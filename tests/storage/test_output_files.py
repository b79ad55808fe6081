"""An output file is replaced only if raytrain wrote it, and it is unchanged at that moment."""

import pytest

from raytrain_app import JobError
from raytrain_app.storage.location import Location
from raytrain_app.storage.output_files import write_output
from tests.support.storage import contents


def writing(content, meanwhile=lambda: None):
    def write(stream):
        stream.write(content)
        meanwhile()

    return write


def test_only_an_unchanged_output_is_replaced_and_only_by_a_whole_one(at):
    file = Location.of(at("out/predicted.jsonl"))
    for content in (b"first", b"later"):
        write_output(file, writing(content))
    before = contents(file.parent)
    assert before["predicted.jsonl"] == b"later"
    with pytest.raises(ZeroDivisionError):
        write_output(file, writing(b"half", lambda: 1 / 0))
    assert contents(file.parent) == before

    with pytest.raises(JobError, match="raytrain did not write it, or it has changed since"):
        write_output(file, writing(b"third", lambda: file.write_bytes(b"saved")))
    assert contents(file.parent) == before | {"predicted.jsonl": b"saved"}
