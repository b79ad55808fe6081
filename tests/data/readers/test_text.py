"""Plain text, and encodings."""
# ruff: noqa: RUF001

import pytest

from raytrain_app import JobError
from tests.data.readers.reading import opened, read, saved

ASCII = b"plain line\n" * 120_000  # more than one block


def test_a_file_is_one_document_or_a_row_for_each_line(tmp_path):
    path = saved(tmp_path / "a.txt", "\ufeff\r\n  One.\r\n\r\nTwo\u2028.\r")
    assert read(path) == [{"text": "  One.\n\nTwo\u2028."}]
    assert read(path, format="lines") == [{"text": "  One."}, {"text": "Two\u2028."}]


@pytest.mark.parametrize("end", ["\n\n", "\n"])
def test_a_long_file_is_cut_at_paragraph_or_line_ends(tmp_path, end):
    text = end.join(f"{number} {'word ' * 100}\nand more." for number in range(10_000))
    data = opened(saved(tmp_path / "a.txt", text))
    pieces, progress = zip(*((row.columns["text"], data.progress) for row in data.rows()), strict=True)
    assert end.join(pieces) == text and all(2**19 < len(piece) < 1.3 * 2**20 for piece in pieces[:-1])
    assert len(pieces) > 3 and list(progress) == sorted(progress) and 0 < progress[0] <= data.progress == 1


@pytest.mark.parametrize(
    "text", ["Größe: 5 m², „schön“", "L’été à Noël, cœur", "¿Qué? ¡Sí, niño!", "Informações, não", "£5 – it’s €6…"]
)
def test_western_text_is_read_as_windows_1252_however_late_it_shows(tmp_path, text):
    data = opened(saved(tmp_path / "a.txt", ASCII + text.encode("cp1252")))
    assert next(data.rows()).columns["text"].endswith("\n" + text) and "Windows-1252" in data.notes[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, мир", "cp1251"),
        ("Καλημέρα", "cp1253"),
        ("שלום עולם", "cp1255"),
        ("こんにちは世界", "shift_jis"),
        ("你好世界", "gbk"),
        ("안녕하세요", "euc_kr"),
    ],
)
def test_another_legacy_encoding_has_to_be_named(tmp_path, text, encoding):
    path = saved(tmp_path / "a.txt", f"one\n{text}".encode(encoding))
    with pytest.raises(JobError, match=r"line 2: not UTF-8 text.* give its encoding"):
        read(path)
    assert read(path, encoding=encoding) == [{"text": f"one\n{text}"}]


@pytest.mark.parametrize(
    ("text", "encoding", "garbled"),
    [
        ("Děkuji, příteli", "cp1250", "pøíteli"),
        ("Un café, schön", "cp850", "sch”n"),
        ("Un café au lait", "mac_roman", "Ž au lait"),
    ],
)
def test_the_note_shows_how_a_related_code_page_reads_as_windows_1252(tmp_path, text, encoding, garbled):
    path = saved(tmp_path / "a.txt", f"one\n{text}".encode(encoding))
    data = opened(path)
    assert list(data.rows()) and garbled in data.notes[0] and "set encoding" in data.notes[0]
    assert read(path, encoding=encoding) == [{"text": f"one\n{text}"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "text",
    ["a\u200bb", "©", "é\n" * 300 + "é", "░▒▓ →←", "# coding: cp1252 é", "語" * 400_000],
    ids=lambda text: text[:9],
)
def test_valid_utf_8_is_read_as_utf_8_however_odd_it_looks(tmp_path, text, encoding):
    assert read(saved(tmp_path / "a.txt", text.encode(encoding))) == [{"text": text}]


@pytest.mark.parametrize("text", ["Questo campo è obbligatorio.", "§ 12 applies", "José and Zoë"])
def test_a_few_western_words_are_not_taken_for_another_script(tmp_path, text):
    assert read(saved(tmp_path / "a.txt", text.encode("cp1252"))) == [{"text": text}]


def test_the_first_utf_8_character_may_span_two_blocks(tmp_path):
    text = "a" * (2**20 - 1) + "é"
    assert read(saved(tmp_path / "a.txt", text)) == [{"text": text}]


@pytest.mark.parametrize("order", [1, -1])
def test_mixed_encodings_never_become_mojibake(tmp_path, order):
    lines = ["café\n".encode(), (b" " * 999 + b"\n") * 1100, "thé\n".encode("cp1252")][::order]
    good, bad = read(saved(tmp_path / "a.txt", b"".join(lines)), format="lines")[::order]
    assert good == {"text": "café"} and "not UTF-8" in bad


def test_utf_8_far_into_a_windows_1252_file_is_refused(tmp_path):
    path = saved(tmp_path / "a.txt", "thé\n".encode("cp1252") + (b" " * 2**20 + b"\n") * 33 + "café".encode())
    with pytest.raises(JobError, match="line 35: UTF-8 text in a file that began as Windows-1252"):
        read(path, format="lines")


def test_a_character_cut_short_is_reported_with_its_line(tmp_path):
    with pytest.raises(JobError, match=r"a\.txt, line 2: cut short, or not utf-16"):
        read(saved(tmp_path / "a.txt", "one\ntwo".encode("utf-16")[:-1]))
    (problem,) = read(saved(tmp_path / "b.txt", "thé\ncafé".encode()[:-1]))
    assert problem.startswith("line 2: not UTF-8")


@pytest.mark.parametrize("padding", [ASCII[:220_000], ASCII], ids=["in the first block", "in a later block"])
def test_utf_8_is_read_as_utf_8_however_late_it_shows(tmp_path, padding):
    data = opened(saved(tmp_path / "a.txt", padding + "a €1 fee".encode()))
    assert next(data.rows()).columns["text"].endswith("\na €1 fee")
    assert data.notes == []


@pytest.mark.parametrize("charset", ["windows-1252", "gb2312"])
@pytest.mark.parametrize("padding", ["", ASCII.decode()], ids=["early", "late"])
def test_a_charset_that_the_text_names_does_not_override_utf_8(tmp_path, charset, padding):
    text = f'<meta charset="{charset}">\n{padding}café'
    assert read(saved(tmp_path / "a.txt", text)) == [{"text": text}]


def test_a_byte_order_mark_overrides_the_declared_encoding(tmp_path):
    path = saved(tmp_path / "a.txt", "café".encode("utf-8-sig"))
    assert read(path, encoding="cp1252") == [{"text": "café"}]


def test_a_stray_nul_does_not_decide_the_encoding(tmp_path):
    path = saved(tmp_path / "a.txt", ASCII + b"a\0b\n" + ASCII * 2 + "thé\n".encode("cp1252"))
    assert read(path, format="lines")[-1] == {"text": "thé"}
