"""Image files and where they come from: every ordinary file reads right, and a bad one is found before training."""

import io
import os
import shutil
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from raytrain_app import JobError, load_job
from raytrain_app.backends.tasks import start_worker
from raytrain_app.data.images.augmentation import augmented
from raytrain_app.data.images.decoding import decode
from raytrain_app.launch.submit.bundle import write_bundle
from raytrain_app.storage.location import Location
from raytrain_app.training.batches import StoredRows
from tests.support.images import CLASSES, image_rows, picture
from tests.support.jobs import job_dict, spec_of, train_on, write_rows
from tests.support.ranks import on_ranks
from tests.tools.inference.test_predict import predicted


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def drawing():
    """Black on white, with no symmetry."""
    pixels = np.full((16, 24), 255, np.uint8)
    pixels[:8, :16] = 0
    return Image.fromarray(pixels)


def transparent(mode):
    ink = drawing().point(lambda value: 255 - value)
    return Image.merge(mode, [*[Image.new("L", ink.size, 0)] * (len(mode) - 1), ink])


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(drawing().rotate(90, expand=True), "JPEG", exif=exif, quality=100)


def with_a_transparent_colour():
    image = drawing().point(lambda value: value // 255).convert("P")
    image.putpalette([0, 0, 0, 9, 0, 9])
    return saved(image, transparency=1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved(drawing()),
        lambda: saved(drawing().convert("1")),
        lambda: saved(drawing().convert("P"), "GIF"),
        with_a_transparent_colour,
        lambda: saved(transparent("RGBA")),
        lambda: saved(transparent("LA")),
        lambda: saved(drawing().convert("CMYK"), "JPEG", quality=100),
        lambda: saved(drawing().convert("CMYK"), "TIFF"),
        lambda: saved(drawing(), "WEBP", lossless=True),
        lambda: saved(drawing(), "BMP"),
        lambda: saved(Image.fromarray(np.asarray(drawing()).astype(np.uint16) * 255 + 255)),
        turned,
    ],
)
def test_an_ordinary_file_reads_as_it_looks(make):
    np.testing.assert_allclose(np.asarray(decode(make()), int), np.asarray(drawing().convert("RGB"), int), atol=2)


@pytest.fixture
def job(tiny_base, tmp_path):
    return job_dict(tmp_path, tiny_base("resnet"), image_rows(tmp_path, 6)) | {"objective": "classify"}


def contents(spec):
    return [(bytes(each.images[0]), int(each.labels[0])) for each in spec.train.take(range(len(spec.train)))]


def originals(tmp_path):
    return [((tmp_path / f"pictures/{number}.png").read_bytes(), number % 3) for number in range(6)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: saved(picture(1))[:-200], "the image pictures/1.png is damaged"),
        (lambda: b"<html>", "the image pictures/1.png is not an image that can be read"),
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "the image .* is not an image that can be read"),
        (
            lambda: saved(Image.new("1", (9000, 8000))),
            "the image .* is 9,000 x 8,000, and an image may have 64,000,000",
        ),
        (lambda: saved(Image.new("1", (20000, 10000))), "the image .* is too large"),
        (lambda: saved(Image.new("1", (1, 5000))), "the image .* crop it to at most 200 times"),
        (None, "there is no file for the image pictures/1.png"),
    ],
)
def test_a_bad_image_is_a_bad_row(job, tmp_path, content, message):
    file = tmp_path / "pictures/1.png"
    file.write_bytes(content()) if content else file.unlink()
    with pytest.raises(JobError, match=rf"train\.jsonl, line 2: {message}.* set data.bad_rows: skip"):
        spec_of(job)
    assert len(spec_of(job, "data.bad_rows=skip").train) == 5


def as_class_folders(tmp_path, root):
    for number in range(6):
        target = root / CLASSES[number % 3] / ("inner" if number > 2 else "") / f"{number} é.PNG"
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / f"pictures/{number}.png", target)
    for litter in ("notes.txt", "ant/.DS_Store", "bee/Thumbs.db", "ant/._0.png"):
        (root / litter).write_text("litter")
    return root


def test_folders_tables_and_parquet_give_the_same_examples(job, tmp_path):
    import datasets

    expected = originals(tmp_path)
    folder = as_class_folders(tmp_path, tmp_path / "set/train")
    as_class_folders(tmp_path, tmp_path / "set/test")
    (tmp_path / "pictures/metadata.csv").write_text(
        "file_name,label\n" + "".join(f"{n}.png,{n % 3}\n" for n in range(6))
    )
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["z", "y", "x"]))
    rows = [{"image": {"bytes": content, "path": None}, "label": label} for content, label in expected]
    datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / "rows.parquet")
    for source in (folder, tmp_path / "set", tmp_path / "pictures", tmp_path / "rows.parquet"):
        spec = spec_of(job, f"data.train={source}")
        assert sorted(contents(spec)) == sorted(expected), source
    assert spec.job.objective.labels == ["z", "y", "x"]
    with pytest.raises(JobError, match=r"data\.eval: .* has several splits"):
        spec_of(job, f"data.eval={tmp_path / 'set'}")

    run = train_on(1, job, f"data.train={folder}", f"data.eval={{path: {tmp_path / 'set'}, split: test}}")
    (tmp_path / "pictures/metadata.csv").unlink()
    found = predicted(run.folder, tmp_path / "pictures", tmp_path / "out.jsonl")
    assert [row["image"] for row in found] == [f"{number}.png" for number in range(6)]
    right = sum(row["prediction"] == CLASSES[number % 3] for number, row in enumerate(found))
    assert right / 6 == run.metrics["eval_accuracy"]


def test_a_changed_image_is_read_again_and_makes_another_run(job, tmp_path):
    train_on(1, job)
    os.utime(tmp_path / "pictures/0.png", (time.time() + 5,) * 2)
    spec = spec_of(job)
    assert not spec.folder.needs_training(spec.job, spec.record)
    picture(9).save(tmp_path / "pictures/0.png")
    spec = spec_of(job)
    assert contents(spec) == originals(tmp_path)
    with pytest.raises(JobError, match=r"different run:\s+data\.train"):
        spec.folder.needs_training(spec.job, spec.record)


def test_a_row_that_names_a_private_image_is_refused_and_nothing_of_it_is_cached(job, tmp_path):
    (tmp_path / "lists").mkdir()
    rows = [row | {"image": f"../{row['image']}"} for row in image_rows(tmp_path, 6)]
    source = f"data.train={write_rows(tmp_path / 'lists/a.jsonl', rows)}"
    with pytest.raises(JobError, match=r"line 1: the image \.\./pictures/0\.png is outside .* set data\.image_root"):
        spec_of(job, source)
    expected = originals(tmp_path)
    assert not any(expected[0][0] in file.read_bytes() for file in (tmp_path / "runs").rglob("*") if file.is_file())
    assert contents(spec_of(job, source, f"data.image_root={tmp_path / 'pictures'}")) == expected


@pytest.mark.slow
def test_a_row_in_a_bucket_reaches_only_its_folder_and_the_image_root(job, tmp_path, s3):
    root, expected = Location.of(s3("set")), originals(tmp_path)
    for number, (content, label) in enumerate(expected):
        (root / f"{CLASSES[label]}/{number} é.png").write_bytes(content)
    address = root.text.partition("?")[0]

    def on_s3(*paths):
        rows = [{"image": path, "label": CLASSES[number % 3]} for number, path in enumerate(paths)]
        Location.of(s3("lists/rows.jsonl")).upload(Path(write_rows(tmp_path / "rows.jsonl", rows)))
        return f"data.train={s3('lists/rows.jsonl')}"

    paths = ["../set/ant/0 é.png", f"{address}/bee/1%20%C3%A9.png", (root / "cat/2 é.png").text]
    assert contents(spec_of(job, on_s3(*paths), f"data.image_root={root}")) == expected[:3]
    assert contents(spec_of(job, f"data.train={tmp_path / 'rows.jsonl'}", f"data.image_root={root}")) == expected[:3]
    assert sorted(contents(spec_of(job, f"data.train={root}"))) == sorted(expected)
    elsewhere = f"{address}/bee/1.png?endpoint_override=127.0.0.1:9&scheme=http"
    for path in (str(tmp_path / "pictures/1.png"), "../private/a.png", elsewhere):
        with pytest.raises(JobError, match=r"line 2: the image [^?]* is outside the data's folder"):
            spec_of(job, on_s3(paths[0], path), f"data.image_root={root}")


@pytest.mark.parametrize("as_folders", [False, True])
def test_a_submitted_job_takes_its_images_along(job, tmp_path, monkeypatch, as_folders):
    (tmp_path / "lists").mkdir()
    rows = [row | {"image": f"../{row['image']}"} for row in image_rows(tmp_path, 6)]
    source = (
        as_class_folders(tmp_path, tmp_path / "set") if as_folders else write_rows(tmp_path / "lists/a.jsonl", rows)
    )
    expected = originals(tmp_path)
    settings = [f"data.train={source}"]
    if as_folders:
        (source / "ant/link.png").symlink_to(tmp_path / "pictures/0.png")
    with pytest.raises(JobError, match="outside the data's folder"):
        write_bundle(load_job(job, settings), tmp_path / "bundle.zip", print)
    if as_folders:
        (source / "ant/link.png").unlink()
    else:
        settings.append(f"data.image_root={tmp_path / 'pictures'}")
    write_bundle(load_job(job, settings), tmp_path / "bundle.zip", print)
    for folder in ("pictures", "set", "lists"):
        shutil.rmtree(tmp_path / folder, ignore_errors=True)
    zipfile.ZipFile(tmp_path / "bundle.zip").extractall(tmp_path / "cluster")
    monkeypatch.chdir(tmp_path / "cluster")
    assert sorted(contents(spec_of("job.yaml"))) == sorted(expected)


def test_augmentation_crops_and_mirrors_by_its_draw():
    image = picture(0, (60, 40))
    crops = [augmented(image, ["crop"], (0, 0, row)) for row in range(200)]
    areas = [crop.width * crop.height / 2400 for crop in crops]
    assert 0.35 <= min(areas) < 0.4 and max(areas) > 0.9 and crops[3] == augmented(image, ["crop"], (0, 0, 3))
    mirrored = [augmented(image, ["flip"], (0, epoch, 0)) for epoch in range(200)]
    assert 80 < mirrored.count(image) == 200 - mirrored.count(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)) < 120
    assert augmented(image, ["crop", "flip"], ()) is image


def pixels_by_step(spec, host):
    loader, seen = StoredRows(start_worker(spec, host)), []
    for step in range(1, spec.job.train.steps + 1):
        batches = loader.take(step, save=None).micro_batches
        is_next_begun = step + 1 in loader._ready
        seen += [
            (example.draw, float(row.sum()), is_next_begun)
            for batch in batches
            for example, row in zip(batch.pack, batch.pending.wait()["pixel_values"], strict=True)
        ]
    return seen


def test_a_rows_pixels_depend_only_on_seed_epoch_and_row_and_are_made_a_step_ahead(job):
    def seen(*settings):
        spec = spec_of(job, "data.augment=[crop, flip]", "train.epochs=2", *settings)
        return on_ranks(1, pixels_by_step, spec)[0]

    plain, shuffled = seen("train.batch_size=6"), seen("train.batch_size=4", "data.shuffle=true")
    assert sorted(each[:2] for each in plain) == sorted(each[:2] for each in shuffled)
    assert len({total for _, total, _ in plain + seen("seed=1")}) > 20
    assert [is_next_begun for *_, is_next_begun in plain] == [True] * 6 + [False] * 6
