"""An image that would reach the model black or blank is redrawn, or is a bad row."""

import struct
import zlib
from dataclasses import replace
from datetime import date

import numpy as np
import pytest
from PIL import Image

from raytrain_app.data.images.decoding import decode
from raytrain_app.data.images.visibility import RedrawnFile, made_visible
from raytrain_app.data.rows import BadRow
from raytrain_app.prepare.data import prepare_inputs
from tests.data.test_images import drawing, saved, transparent
from tests.support.images import image_rows
from tests.support.jobs import job_dict, spec_of

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
GREYS = np.arange(256).reshape(16, 16)


def grey_file(values, dtype, kind="TIFF"):
    return saved(Image.fromarray(np.asarray(values).astype(dtype)), kind)


def white_ink(mode):
    return Image.merge(mode, [*[Image.new("L", (24, 16), 255)] * (len(mode) - 1), drawing()])


@pytest.mark.parametrize(
    ("make", "expected", "is_as_served"),
    [
        (lambda: grey_file(RAMP * 4095, np.uint16, "PNG"), GREYS, False),
        (lambda: grey_file(RAMP * 16383, ">u2"), GREYS, False),
        (lambda: grey_file(GREYS, np.uint16), GREYS, True),
        (lambda: grey_file(RAMP * 32768, np.uint16), GREYS / 2, False),  # a dim picture of 16 bits stays dim
        (lambda: grey_file(RAMP * 4000 - 1000, np.int32), GREYS, False),
        (lambda: grey_file(0.05 + RAMP / 20, np.float32), GREYS, False),
        (lambda: grey_file(RAMP / 2, np.float32), GREYS / 2, False),
        (lambda: grey_file(np.where(GREYS == 9, np.nan, RAMP), np.float32), np.where(GREYS == 9, 0, GREYS), False),
        (lambda: saved(white_ink("RGBA")), drawing(), False),
        (lambda: saved(white_ink("LA")), drawing(), False),
        (lambda: saved(drawing().convert("P"), "GIF", transparency=0), drawing(), False),
    ],
)
def test_the_picture_can_be_seen_in_the_file_that_workers_decode(make, expected, is_as_served):
    content, picture = made_visible(make(), "it")
    np.testing.assert_allclose(np.asarray(decode(content).convert("L")), np.asarray(expected, float), atol=1)
    assert picture.tobytes() == decode(content).tobytes()
    assert isinstance(content, RedrawnFile) != is_as_served


@pytest.mark.parametrize("image", [drawing(), transparent("RGBA"), Image.new("RGBA", (4, 4), "white")])
def test_an_image_that_can_be_seen_keeps_its_file(image):
    assert made_visible(saved(image), "it")[0] == saved(image)


def colour_png_of_16_bits(value):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(struct.pack(">B3H", 0, value, value, value)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def test_an_image_that_cannot_be_made_visible_is_a_bad_row():
    assert made_visible(colour_png_of_16_bits(40000), "it")[1].getpixel((0, 0)) == (156, 156, 156)
    for content, message in (
        (colour_png_of_16_bits(4095), "would be read as black"),
        (saved(Image.new("RGBA", (4, 4), (9, 9, 9, 0))), "transparent all over"),
        (grey_file(RAMP * np.nan, np.float32), "no pixel that is a number"),
    ):
        with pytest.raises(BadRow, match=message):
            made_visible(content, "it")


@pytest.mark.parametrize("reads_text", [False, True])
def test_a_run_is_told_and_a_stored_run_keeps_its_pixels(tiny_base, tiny_with_eyes, tmp_path, reads_text):
    rows = image_rows(tmp_path, 2)
    scan = grey_file(RAMP * 4095, np.uint16, "PNG")
    (tmp_path / "pictures/0.png").write_bytes(scan)
    job = job_dict(tmp_path, tiny_base("resnet"), rows) | {"objective": "classify"}
    if reads_text:
        rows = [{"image": row["image"], "prompt": "what?", "completion": row["label"]} for row in rows]
        job = job_dict(tmp_path, tiny_with_eyes("gemma3"), rows)
    events = []
    spec = spec_of(job, events=events)
    assert decode(spec.train.take([0])[0].images[0]).getextrema()[0] == (0, 255)
    assert "1 row has an image of more than 8 bits" in str(events)

    vocabulary = replace(spec.source.vocabulary(spec.source.tokenizer()), tokenisation=3)
    stored = prepare_inputs(spec.job, spec.source.config(), vocabulary, date.today(), events.append)
    assert bytes(stored.train.take([0])[0].images[0]) == scan and decode(scan).getextrema()[0] == (0, 15)
