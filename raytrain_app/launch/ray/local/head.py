"""The child process that runs the local Ray. It imports the libraries while its parent prepares the job."""

import gc
import importlib
import os
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from raytrain_app.errors import RaytrainError, RunError, first_line
from raytrain_app.launch.failures import out_of_space
from raytrain_app.launch.ray.local import fork_server
from raytrain_app.launch.ray.local.session import Errand, Head, end_session
from raytrain_app.reporting.events import Event
from raytrain_app.reporting.streams import open_log, protect_output

_LIBRARIES = (
    "raytrain_app.launch.ray.supervisor",
    "raytrain_app.backends.tasks",
    "raytrain_app.backends.fsdp.starting",
    "transformers.modeling_layers",
)


def _preload(names: list[str]) -> None:
    gc.disable()
    for name in names:
        with suppress(Exception):  # the import fails again where it is needed, and there is a log by then
            importlib.import_module(name)
    gc.freeze()  # or garbage collection in a fork would touch, and so copy, every object of the libraries
    gc.enable()


def _serve(parent: Connection, errand: Errand, scratch: Path) -> None:
    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            while parent.recv():
                stop.set()
        end()

    def end() -> None:
        end_session(os.getsid(0), scratch)
        os._exit(0)

    def send(message: Event | RaytrainError | bytes | None) -> None:
        with sending:
            parent.send(message)

    with open_log(errand.log) as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    protect_output()
    os.register_at_fork(after_in_child=parent.close)  # or the parent would not notice this process ending
    stop = threading.Event()
    sending = threading.Lock()
    watchdog = threading.Thread(target=end_with_parent, daemon=True)
    try:
        import ray

        python = fork_server.start(scratch, Path(ray.__file__).parent, when_orphaned=end)
        watchdog.start()
        send(errand.function(Head(scratch, python, send, stop)))
    except RaytrainError as error:
        send(error)
    except BaseException as error:
        traceback.print_exc()
        send(out_of_space(error) or RunError(f"Ray failed: {first_line(error)}. See {errand.log}"))
    if watchdog.is_alive():
        watchdog.join()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    os.environ.pop("GLIBC_TUNABLES", None)  # already in effect for the forks, and not meant for Ray's servers
    _preload([*_LIBRARIES, *sys.argv[2:]])
    connection = Connection(int(sys.argv[1]))
    _serve(connection, *connection.recv())
