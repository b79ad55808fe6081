"""Tokenising once, on any number of processes, and never serving stale tokens."""

import gzip
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from raytrain_app import JobError, RunError
from raytrain_app.data.cache import files
from raytrain_app.data.formats.preferences import encode_pair
from raytrain_app.data.preparation import Preparer
from raytrain_app.data.readers import Data
from raytrain_app.data.tokenize import chunks
from raytrain_app.data.tokenize.encoder import Lengths, RowEncoder
from raytrain_app.launch.parallel_map import parallel_map
from raytrain_app.storage.location import Location
from tests.support.encoding import encoder_for, everything, prepared
from tests.support.jobs import write_rows
from tests.support.models import CHATML, tiny_tokenizer

ROWS = [{"q": f"sky {number}?", "a": "red " * (1 + number % 7)} for number in range(200)]
DATA = {"prompt": "{q}", "completion": "{a}"}


@pytest.fixture
def rows(tmp_path):
    return Path(write_rows(tmp_path / "rows.jsonl", ROWS))


def tokens(examples):
    return [
        (example.input_ids.tolist(), example.labels.tolist(), example.references) for example in everything(examples)
    ]


def test_the_same_content_hits_under_any_name_with_the_same_counts(rows, tmp_path):
    first = prepared(rows, limits=(12, 12), overlong="drop", **DATA)
    moved = shutil.copy(rows, tmp_path / "moved.jsonl")
    again = prepared(moved, tiny_tokenizer(None), limits=(12, 12), overlong="drop", shuffle=False, **DATA)
    assert (first.was_cached, again.was_cached) == (False, True)
    assert first.stats.dropped and (again.stats.dropped, again.fingerprint) == (first.stats.dropped, first.fingerprint)
    assert again.stats.overlong == [line.replace("rows.jsonl", "moved.jsonl") for line in first.stats.overlong]


def test_one_character_of_the_data_a_template_or_the_tokenizer_misses(rows):
    grown = tiny_tokenizer()
    grown.add_tokens(["y"])
    attempts = [
        prepared(rows, tiny_tokenizer(), **DATA),
        prepared(rows, tiny_tokenizer(), **DATA | {"prompt": "{q}!"}),
        prepared(rows, tiny_tokenizer(), **DATA, system="a"),
        prepared(rows, tiny_tokenizer(), **DATA, limits=(99, 99)),
        prepared(rows, tiny_tokenizer(" " + CHATML), **DATA),
        prepared(rows, tiny_tokenizer(adds="<s> $A"), **DATA),
        prepared(rows, grown, **DATA),
    ]
    rows.write_text(rows.read_text().replace("sky 199", "sky 198"))
    attempts.append(prepared(rows, tiny_tokenizer(), **DATA))
    assert not any(attempt.was_cached for attempt in attempts)


def fixed_tokenizer():
    """Returns a byte-level BPE tokenizer whose ids do not depend on a trainer."""
    merges = [("Ġ", "b"), ("l", "u"), ("Ġb", "lu"), ("Ġblu", "e"), ("?", "Ġ"), ("Ċ", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<pad>", "</s>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def test_the_tokens_change_only_together_with_the_cache_version(tmp_path):
    def fingerprint(name, content, encode_row=RowEncoder.encode, **settings):
        path = tmp_path / name
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            write_rows(path, content)
        encoder = encoder_for(fixed_tokenizer(), **settings)
        chunk_encoder = chunks.ChunkEncoder(encoder, Lengths(128, 128), encode_row)
        preparer = Preparer(chunk_encoder, Location.of(tmp_path / "runs"))
        return preparer.prepare("data.train", str(path)).fingerprint

    turns = [
        ("system", "Be brief."),
        ("user", "Sky?"),
        ("assistant", " blue\n"),
        ("user", "Café?"),
        ("assistant", "no"),
    ]
    chats = [{"messages": [{"role": role, "content": text} for role, text in turns]}]
    completions = [{"prompt": "Sky? ", "completion": "blue"}, {"prompt": "Sea?", "completion": " blue\n\n"}]
    pairs = [{"prompt": "Sky?", "chosen": " blue", "rejected": " not blue"}]
    table = 'q;a\r\nCafé?;"one\r\ntwo"\r\nNA;007\r\n'.encode("cp1252")
    found = {
        "version": files.CACHE_VERSION,
        "chat": fingerprint("chats.jsonl", chats, chat_template="chatml"),
        "completion": fingerprint("completions.jsonl", completions),
        "completion as chat": fingerprint("completions.jsonl", completions, chat_template="chatml"),
        "encoder-decoder": fingerprint("completions.jsonl", completions, pair=True),
        "text": fingerprint("texts.jsonl", [{"text": "blue"}, {"text": "The sky is blue.\n\n" * 20}]),
        "preference pair": fingerprint("pairs.jsonl", pairs, encode_pair),
        "table": fingerprint("table.csv", table, **DATA),
    }
    pinned = {
        "version": 3,
        "chat": "1 examples, tokens cd0c69347b89baa5",
        "completion": "2 examples, tokens 456c1b658784c501",
        "completion as chat": "2 examples, tokens 45a9d885e52d72a2",
        "encoder-decoder": "2 examples, tokens e562e5e122b9e65a",
        "text": "4 examples, tokens 8abc456435955844",
        "preference pair": "2 examples, tokens 32cbbcde37075755",
        "table": "2 examples, tokens 3127a189b162375f",
    }
    assert found == pinned, "If the tokens are meant to change, raise CACHE_VERSION, and then pin both again."


def test_another_version_row_function_or_schema_has_another_file(tmp_path, monkeypatch):
    usual = chunks.ChunkEncoder(encoder_for(), Lengths(9, 9))

    def name(chunk_encoder=usual):
        return files.cache_file(Location.of(tmp_path), "rows", chunk_encoder).name

    def namesake(encoder, columns):
        return encoder.encode(columns)

    namesake.__qualname__ = RowEncoder.encode.__qualname__  # but of another module
    names = [name(), name(replace(usual, encode_row=namesake))]
    monkeypatch.setattr(files, "CACHE_VERSION", files.CACHE_VERSION + 1)
    names.append(name())
    monkeypatch.setattr(files, "SCHEMA", files.SCHEMA.remove(0))
    names.append(name())
    assert len(set(names)) == len(names)


@pytest.mark.parametrize("kept", [0, 0.5, 0.999])
def test_a_file_that_was_cut_short_is_made_again(rows, kept):
    first = prepared(rows, **DATA)
    file = Path(first.examples.file)
    content = file.read_bytes()
    file.write_bytes(content[: int(len(content) * kept)])
    assert not prepared(rows, **DATA).was_cached and file.read_bytes() == content


def damage(path, at, zeros=0):
    """Flips one bit, or writes zeros, in place."""
    with Path(path).open("r+b") as file:
        file.seek(at)
        (byte,) = file.read(1)
        file.seek(at)
        file.write(bytes(zeros) or bytes([byte ^ 1]))


def test_a_flipped_bit_or_a_zeroed_page_anywhere_is_noticed_and_rebuilt(rows):
    file = Path(prepared(rows, **DATA).examples.file)
    content = file.read_bytes()
    flips = [(at, 0) for at in (*range(0, len(content), len(content) // 8), len(content) - 1)]
    for at, zeros in [*flips, (4096, 4096), (0, len(content))]:
        damage(file, at, zeros)
        again = prepared(rows, **DATA)
        assert not again.was_cached and "was damaged" in again.stats.notes[-1] and file.read_bytes() == content
    assert prepared(rows, **DATA).stats.notes == []


def test_a_worker_replaces_its_damaged_copy_and_refuses_a_damaged_original(rows, s3):
    examples = prepared(rows, storage=s3("runs"), **DATA).examples
    handed, expected = pickle.dumps(examples), tokens(examples)
    damage(examples.file.on_this_node(), 4096, 4096)
    assert tokens(pickle.loads(handed)) == expected

    damage(examples.file.on_this_node(), 4096, 4096)
    examples.file.upload(examples.file.on_this_node())
    with pytest.raises(RunError, match=r"the token cache .* is damaged\. Delete that file"):
        tokens(pickle.loads(handed))
    again = prepared(rows, storage=s3("runs"), **DATA)
    assert not again.was_cached and tokens(again.examples) == expected


def before_reading(monkeypatch, action):
    """Runs `action` once, between the hashing of the files and the reading of their rows."""
    real = Data.rows_by_source

    def rows(data):
        monkeypatch.setattr(Data, "rows_by_source", real)
        action()
        return real(data)

    monkeypatch.setattr(Data, "rows_by_source", rows)


@pytest.mark.parametrize("packed", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_rows_appended_meanwhile_stay_out_of_the_shorter_files_tokens(rows, tmp_path, monkeypatch, packed):
    content = packed(rows.read_bytes())
    rows.write_bytes(content)
    pristine = Path(shutil.copy(rows, tmp_path / "pristine.jsonl"))
    before_reading(monkeypatch, lambda: rows.write_bytes(content + packed(b'{"q": "late?", "a": "red"}\n')))
    first, served = prepared(rows, **DATA), prepared(pristine, **DATA)
    assert (served.was_cached, len(served.examples), served.stats.notes) == (True, len(ROWS), [])
    assert "grew while it was read" in first.stats.notes[0]
    assert len(prepared(rows, **DATA).examples) == len(ROWS) + 1


@pytest.mark.parametrize("new_rows", [ROWS[:-1], [*ROWS[::-1], *ROWS]], ids=["shorter", "longer"])
def test_a_file_that_is_rewritten_meanwhile_is_refused_and_not_cached(rows, monkeypatch, new_rows):
    before_reading(monkeypatch, lambda: write_rows(rows, new_rows))
    with pytest.raises(JobError, match=r"rows\.jsonl changed while it was read"):
        prepared(rows, **DATA)
    write_rows(rows, ROWS)
    assert not prepared(rows, **DATA).was_cached


def test_workers_are_handed_a_location_and_not_the_tokens(rows):
    examples = prepared(rows, **DATA).examples
    expected = tokens(examples)
    pickled = pickle.dumps(examples)
    assert len(pickled) < 600
    assert tokens(pickle.loads(pickled)) == expected


def test_storage_that_cannot_be_written_is_named(rows):
    with pytest.raises(JobError, match=r"storage: can't use .*inside-a-file"):
        prepared(rows, storage=rows / "inside-a-file", **DATA)


def test_a_remote_cache_is_copied_once_to_each_node(rows, s3, tmp_path, monkeypatch):
    expected = tokens(prepared(rows, **DATA).examples)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node1"))
    examples = prepared(rows, storage=s3("my runs"), **DATA).examples
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "node2"))
    assert prepared(rows, storage=s3("my runs"), **DATA).was_cached
    (copy,) = (tmp_path / "node2").rglob("*.arrow")
    made = copy.stat()
    assert tokens(pickle.loads(pickle.dumps(examples))) == expected
    assert [path.stat().st_ino for path in (tmp_path / "node2").rglob("*.arrow")] == [made.st_ino]


def test_many_processes_give_the_same_tokens_counts_and_first_error(rows, tmp_path, monkeypatch):
    settings = {"limits": (12, 12), "overlong": "truncate", **DATA}
    alone = prepared(rows, **settings)
    monkeypatch.setattr(chunks, "CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr("raytrain_app.launch.parallel_map.usable_cores", lambda: 3)
    together = prepared(rows, storage=tmp_path / "other", parallel_map=parallel_map, **settings)
    assert (together.fingerprint, together.stats) == (alone.fingerprint, alone.stats)
    assert tokens(together.examples) == tokens(alone.examples)

    write_rows(rows, [*ROWS[:150], {"q": "?"}, *ROWS[:9], {"a": "!"}])
    with pytest.raises(JobError, match=r"line 151: data\.completion names the column a"):
        prepared(rows, parallel_map=parallel_map, **settings)
