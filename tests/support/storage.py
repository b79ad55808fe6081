"""A real MinIO server on loopback."""

import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.commands import free_port, wait_until

KEYS = {"AWS_ACCESS_KEY_ID": "raytrain-tests", "AWS_SECRET_ACCESS_KEY": "a-dummy-secret"}


def uri(port, path):
    return f"s3://bucket/{path}?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"


@contextmanager
def minio(folder):
    """Yields the port of a server with one empty bucket, called `bucket`."""
    if not shutil.which("minio"):
        assert not os.environ.get("CI"), "CI needs minio on the PATH"
        pytest.skip("needs minio on the PATH")
    port = free_port()
    (folder / "data/bucket").mkdir(parents=True)
    env = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "HOME": str(folder)}
    env |= dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
    command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", folder / "data"]

    def is_ready():
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=5).status == 200
        except OSError:
            return False

    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(is_ready, 60)
            yield port
        finally:
            server.kill()
