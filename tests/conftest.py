import gc
import os
import signal
from functools import cache
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface")  # the rest is moved
os.environ.pop("RAY_ADDRESS", None)  # no test may land on someone's cluster
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of processes compiles the package again
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support/site"), os.environ.get("PYTHONPATH")])
)

import pytest
import torch

from raytrain_app.model.verify.packing import why_not_packable
from tests.support import images, storage
from tests.support.hosts import Network
from tests.support.jobs import UNEQUAL, job_dict, token_rows
from tests.support.models import FAMILIES, is_pair, save_model
from tests.support.ranks import close_pools


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Spreads the cases of a test marked `cases(fast=N, ci=M)` over `make test`, `test-all` and `test-release`."""
    for _, group in groupby(sorted(items, key=_test_of), _test_of):
        cases = list(group)
        marker = cases[0].get_closest_marker("cases")
        if marker is None:
            continue
        in_ci = _evenly_spaced(cases, marker.kwargs.get("ci", len(cases)))
        fast = _evenly_spaced(in_ci, marker.kwargs.get("fast", 0))
        for case in cases:
            if case not in fast:
                case.add_marker("slow" if case in in_ci else "release")


def _test_of(item):
    return item.nodeid.partition("[")[0]


def _evenly_spaced(cases, count):
    """Starts with the first case. Any more include the last."""
    return [cases[round(at * (len(cases) - 1) / max(1, count - 1))] for at in range(count)]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failed_if_skipped((yield), excused=item.get_closest_marker("gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skipped((yield))


def _failed_if_skipped(report, excused=False):
    """CI installs all that the tests need but a GPU, so any other skip there would hide a test that no longer runs."""
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome, report.longrepr = "failed", f"No test may be skipped under CI. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _session(tmp_path_factory):
    os.environ.pop("AWS_SESSION_TOKEN", None)
    os.environ.update(storage.KEYS, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all that the libraries made on import
    signal.signal(signal.SIGINT, signal.default_int_handler)  # started in the background, children would ignore it
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # and this, under nohup
    with patch("raytrain_app.prepare.model.why_not_packable", _probed_once):
        yield
    close_pools()


def _probed_once(config, *options, results={}):  # noqa: B006
    """The packing probe depends only on the config, and most tests use the same few."""
    key = (repr(config.to_dict() | {"_name_or_path": ""}), *options)
    if key not in results:
        results[key] = why_not_packable(config, *options)
    return results[key]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model."""
    return cache(lambda family: save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny_base(tmp_path_factory, tiny):
    """`tiny_base("resnet")` is the folder of a small model to make a classifier of. A decoder is `tiny`'s."""
    saved = cache(lambda family: images.save_classifier_base(tmp_path_factory.mktemp(family), family))
    return lambda family: tiny(family) if family in FAMILIES else saved(family)


@pytest.fixture(scope="session")
def tiny_with_eyes(tmp_path_factory):
    """`tiny_with_eyes("gemma3")` is the folder of a small vision-language model and its processor."""
    return cache(lambda family: images.save_vision_language_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    with storage.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def s3(minio_port, tmp_path):
    """`s3("some/path")` is a URI on a real server, in a folder of this test's own."""
    return lambda path: storage.uri(minio_port, f"{tmp_path.name}/{path}")


@pytest.fixture(scope="session")
def gcs_port(tmp_path_factory):
    with storage.gcs(tmp_path_factory.mktemp("gcs")) as port:
        yield port


@pytest.fixture(params=["disk", "s3", "gcs"])
def at(request, tmp_path):
    """`at("a/b")` is a path or a URI, on each kind of storage in turn."""
    if request.param == "gcs":
        port = request.getfixturevalue("gcs_port")
        return lambda path: storage.gcs_uri(port, f"{tmp_path.name}/{path}")
    return request.getfixturevalue("s3") if request.param == "s3" else lambda name: f"{tmp_path}/set [1]/{name}"


@pytest.fixture
def network(tmp_path, tmp_path_factory):
    with Network(tmp_path / "network", hidden=tmp_path_factory.getbasetemp()) as started:
        yield started


@pytest.fixture
def job_for(tiny, tmp_path):
    """`job_for("llama")` trains it on tokenised rows of the given shapes, or on the given rows."""

    def job_for(family, shapes=UNEQUAL, rows=None):
        return job_dict(tmp_path, tiny(family), rows or token_rows(shapes, is_pair(family)))

    return job_for


@pytest.fixture
def scoring_leaks():
    """For tests of a metric, whose tiny model gets only those eval rows right that it has memorised."""
    with patch("raytrain_app.prepare.data.without_leaks", lambda job, held_out, *_: held_out):
        yield
