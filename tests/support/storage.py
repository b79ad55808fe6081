"""Object storage on loopback: a real MinIO server, and an emulator of GCS."""

import hashlib
import hmac
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from urllib.parse import urlencode
from xml.etree import ElementTree

from raytrain_app.storage.location import Location
from tests.support.commands import free_port, needs, wait_until

KEYS = {"AWS_ACCESS_KEY_ID": "raytrain-tests", "AWS_SECRET_ACCESS_KEY": "a-dummy-secret"}


def uri(port, path, host="127.0.0.1"):
    return f"s3://bucket/{path}?endpoint_override={host}:{port}&scheme=http&region=us-east-1"


def gcs_uri(port, path):
    """Anonymous, since a client that looks for credentials asks the cloud's metadata server."""
    return f"gs://anonymous@bucket/{path}?endpoint_override=127.0.0.1:{port}&scheme=http"


def contents(folder):
    """Returns each file's bytes by its path inside the folder, on any storage."""
    folder = folder if isinstance(folder, Location) else Location.of(folder)
    return {name: (folder / name).read_bytes() for name, info in folder.listing(recursive=True).items() if info.is_file}


def start_minio(folder, address, wrapper=()):
    """A server with one empty bucket, called `bucket`."""
    needs(shutil.which("minio"), "minio on the PATH")
    (folder / "data/bucket").mkdir(parents=True)
    env = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "HOME": str(folder)}
    env |= dict(zip(("MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"), KEYS.values(), strict=True))
    command = [*wrapper, "minio", "server", "--quiet", "--address", address, folder / "data"]
    return subprocess.Popen(command, env=os.environ | env, stdout=subprocess.DEVNULL)


@contextmanager
def minio(folder):
    """Yields the port of a server on loopback."""
    port = free_port()
    with _serving(start_minio(folder, f"127.0.0.1:{port}"), f"http://127.0.0.1:{port}/minio/health/cluster"):
        yield port


@contextmanager
def gcs(folder):
    """Yields the port of an emulator with one empty bucket, called `bucket`. It makes no markers for folders."""
    needs(find_spec("gcp_storage_emulator"), "gcp-storage-emulator")
    port = free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--in-memory", "--default-bucket=bucket", "--quiet"]
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", *options]
    server = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
    with _serving(server, f"http://127.0.0.1:{port}/storage/v1/b/bucket"):
        yield port


@contextmanager
def _serving(server, url):
    def is_ready():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).status == 200
        except OSError:
            return False

    with server:
        try:
            wait_until(is_ready, 60)
            yield
        finally:
            server.kill()


def keys_limited_to(port, policy):
    """Returns the environment of a MinIO session that may do only what the policy allows."""
    body = urlencode({"Action": "AssumeRole", "Version": "2011-06-15", "Policy": json.dumps(policy)})
    host, now = f"127.0.0.1:{port}", time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())

    def digest(text):
        return hashlib.sha256(text.encode()).hexdigest()

    # AWS Signature Version 4
    scope, names = f"{now[:8]}/us-east-1/sts/aws4_request", "host;x-amz-date"
    request = f"POST\n/\n\nhost:{host}\nx-amz-date:{now}\n\n{names}\n{digest(body)}"
    signature = f"AWS4{KEYS['AWS_SECRET_ACCESS_KEY']}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest(request)}"):
        signature = hmac.digest(signature, part.encode(), "sha256")
    proof = f"Credential={KEYS['AWS_ACCESS_KEY_ID']}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
    headers = {"Authorization": f"AWS4-HMAC-SHA256 {proof}", "X-Amz-Date": now}
    with closing(HTTPConnection(host)) as server:
        server.request("POST", "/", body, headers | {"Content-Type": "application/x-www-form-urlencoded"})
        reply = server.getresponse()
        content = reply.read()
    assert reply.status == 200, content
    tags = dict(zip((*KEYS, "AWS_SESSION_TOKEN"), ("AccessKeyId", "SecretAccessKey", "SessionToken"), strict=True))
    return {name: ElementTree.fromstring(content).findtext(f".//{{*}}{tag}") for name, tag in tags.items()}


class Relay(ThreadingHTTPServer):
    """Passes requests on to MinIO, but answers 403 to those for which `refuses(method, path)` holds."""

    def __init__(self, minio_port):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def relay(handler):
                body = bytearray(handler.rfile.read(int(handler.headers["Content-Length"] or 0)))
                while handler.headers["Transfer-Encoding"] == "chunked" and not body.endswith(b"\r\n0\r\n\r\n"):
                    body += handler.rfile.readline()
                status, headers, content = 403, [("Content-Length", "0")], b""
                if not self.refuses(handler.command, handler.path):
                    with closing(HTTPConnection("127.0.0.1", minio_port)) as minio:
                        minio.request(handler.command, handler.path, body, dict(handler.headers))
                        reply = minio.getresponse()
                        status, headers, content = reply.status, dict(reply.getheaders()), reply.read()
                    if headers.pop("Transfer-Encoding", None):
                        headers["Content-Length"] = len(content)
                    headers = headers.items()
                handler.send_response_only(status)
                for header in headers:
                    handler.send_header(*header)
                handler.end_headers()
                handler.wfile.write(content)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
            disable_nagle_algorithm = True

        super().__init__(("127.0.0.1", 0), Handler)
        self.refuses = lambda method, path: False
        threading.Thread(target=self.serve_forever, daemon=True).start()
