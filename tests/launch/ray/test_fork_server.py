"""The stand-in for `python`, against the real one."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.commands import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is plain Python")

HOLDER = """
import sys
from pathlib import Path
import ray.train.torch
from raytrain_app.launch.ray.local import fork_server
folder = Path(sys.argv[1])
print(fork_server.start(folder, folder / "it's ours", (folder / "orphaned").touch), flush=True)
sys.stdin.read()
"""
SCRIPT = """
import json, os, random, sys
is_forked = "ray" in sys.modules
import ray
chance = [ray.WorkerID.from_random().hex(), ray.ObjectRef.from_random().hex(), random.random()]
print(json.dumps([is_forked, chance, __name__, sys.argv[1:], os.getcwd(), os.environ["SAID"], sys.stdin.read()]))
"""


@pytest.mark.slow
def test_scripts_run_in_forks_as_they_would_alone_and_the_server_ends_with_its_holder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("f")  # a socket's path has to be short
    (folder / "it's ours").mkdir()
    ours, other = folder / "it's ours/script.py", folder / "script.py"

    def run(python, script):
        script.write_text(SCRIPT)
        command, environment = [python, "-u", script, "a b", "$HOME"], {**os.environ, "SAID": "é"}
        return json.loads(subprocess.check_output(command, input=b"in", env=environment, cwd=folder))

    command = [sys.executable, "-c", HOLDER, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        python = holder.stdout.readline().strip()
        first, second, outside, plain = (
            *(run(python, each) for each in (ours, ours, other)),
            run(sys.executable, ours),
        )
        assert not (folder / "orphaned").exists()
    assert [each[0] for each in (first, second, outside, plain)] == [True, True, False, False]
    assert first[2:] == outside[2:] == plain[2:]
    assert set(first[1]).isdisjoint(second[1])
    wait_until((folder / "orphaned").exists, 10)
