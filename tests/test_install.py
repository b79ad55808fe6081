"""Installed away from the checkout, it trains."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.commands import write_job


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.release
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_works(route, job_for, tmp_path, pytestconfig):
    source = tmp_path / "source"
    shutil.copytree(
        pytestconfig.rootpath / "raytrain_app", source / "raytrain_app", ignore=shutil.ignore_patterns("*.pyc")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(pytestconfig.rootpath / name, source)
    if route == "wheel":
        run(sys.executable, "-m", "build", "--wheel", source)
        (package,) = source.glob("dist/*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run(*git, *step)
        package = f"git+{source.as_uri()}"

    # The new environment borrows this one's libraries, but a path in a .pth file brings no editable install along.
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "--no-deps", package)
    (next(venv.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    where = run(venv / "bin/python", "-c", "import raytrain_app; print(raytrain_app.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(venv)

    job = write_job(tmp_path / "job.yaml", job_for("llama"))
    settings = ["parallel.workers=2", "data.chat_template=chatml"]  # which is a file in the package
    if route == "git":  # pip builds the same wheel, so one of the two routes is enough to train
        assert json.loads(run(venv / "bin/raytrain", "data", job, *settings, "--json", cwd=tmp_path))["examples"] == 8
        return
    result = json.loads(run(venv / "bin/raytrain", "train", job, *settings, cwd=tmp_path))
    assert Path(result["model"], "model.safetensors").is_file()
