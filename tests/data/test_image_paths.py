"""Which files a row's image path can reach."""

from pathlib import Path

import pytest

from raytrain_app.data.images.reach import OutOfReach, Reach
from raytrain_app.data.in_memory import FOLDER
from raytrain_app.storage.location import Location


@pytest.fixture
def top(tmp_path):
    for name in ("data/a.png", "data/sub/b.png", "data-2/a.png", "private/a.png", "pictures/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "data/link.png").symlink_to("../private/a.png")
    (tmp_path / "data/linked").symlink_to("../private")
    (tmp_path / "data/near.png").symlink_to("sub/b.png")
    return tmp_path


def read(folder, path, image_root=None):
    return Path(Reach.of_rows(Location.of(folder), image_root and str(image_root)).located(path)).read_text()


@pytest.mark.parametrize("has_root", [False, True])
@pytest.mark.parametrize(
    "path",
    [
        *("../private/a.png", "sub/../../private/a.png", "..\\private\\a.png", "../data-2/a.png"),
        *("TOP/private/a.png", "TOP/data/../private/a.png", "file://TOP/data/%2e%2e/private/a.png"),
        *("link.png", "linked/a.png", "TOP/data/link.png", "s3://bucket/a.png"),
    ],
)
def test_a_path_that_leads_outside_is_refused(top, path, has_root):
    with pytest.raises(OutOfReach, match=r"set data\.image_root"):
        read(top / "data", path.replace("TOP", str(top)), top / "pictures" if has_root else None)


@pytest.mark.parametrize("path", ["sub/b.png", "sub\\b.png", "../data/sub/b.png", "TOP/data/sub/b.png", "near.png"])
def test_a_path_that_stays_inside_is_read(top, path):
    assert read(top / "data", path.replace("TOP", str(top))) == "data/sub/b.png"


@pytest.mark.parametrize("root", ["private", "."])
@pytest.mark.parametrize("path", ["../private/a.png", "TOP/private/a.png", "link.png", "linked/a.png"])
def test_any_image_root_that_holds_the_file_lets_it_be_read(top, path, root):
    assert read(top / "data", path.replace("TOP", str(top)), top / root) == "private/a.png"


def test_a_snapshot_in_the_hubs_cache_reaches_its_own_blobs(top):
    snapshot, blobs = top / "datasets--me--set/snapshots/c0ffee", top / "datasets--me--set/blobs"
    for folder in (snapshot, blobs):
        folder.mkdir(parents=True)
    (blobs / "1f").write_text("blob")
    (snapshot / "a.png").symlink_to("../../blobs/1f")
    assert read(snapshot, "a.png") == "blob"
    with pytest.raises(OutOfReach):
        read(snapshot, "../../../private/a.png")


def test_typed_paths_and_rows_from_python_reach_the_disk_but_a_hub_data_set_does_not(top):
    private = str(top / "private/a.png")
    assert Reach.of_typed_paths().located(private).text == private
    assert read(top / FOLDER, private) == "private/a.png"
    for reach in (Reach.of_rows(Location.of(top / FOLDER), str(top / "pictures")), Reach.of_rows(None, None)):
        with pytest.raises(OutOfReach):
            reach.located(private)


def test_a_row_in_a_bucket_stays_under_its_folder():
    reach = Reach.of_rows(Location.of("s3://b/set?region=x"), None)
    for path in ("a b.png", "../set/a b.png", "s3://b/set/a%20b.png"):
        assert reach.located(path).text == "s3://b/set/a%20b.png?region=x"
    for path in ("../a.png", "../set-2/a.png", "s3://b/a.png", "s3://b/set/%2e%2e/a.png", "s3://c/set/a.png", "/a.png"):
        with pytest.raises(OutOfReach):
            reach.located(path)
