"""A real MinIO server on loopback."""

import os
import shutil
import subprocess
import threading
import urllib.request
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.commands import free_port, needs, wait_until

KEYS = {"AWS_ACCESS_KEY_ID": "raytrain-tests", "AWS_SECRET_ACCESS_KEY": "a-dummy-secret"}


def uri(port, path, host="127.0.0.1"):
    return f"s3://bucket/{path}?endpoint_override={host}:{port}&scheme=http&region=us-east-1"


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

    def is_ready():
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(f"http://127.0.0.1:{port}/minio/health/cluster", timeout=5).status == 200
        except OSError:
            return False

    with start_minio(folder, f"127.0.0.1:{port}") as server:
        try:
            wait_until(is_ready, 60)
            yield port
        finally:
            server.kill()


class Relay(ThreadingHTTPServer):
    """Passes requests on to MinIO, but answers 403 to those for which `refuses(method, path)` holds."""

    def __init__(self, minio_port):
        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def relay(handler):
                body = handler.rfile.read(int(handler.headers["Content-Length"] or 0))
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
