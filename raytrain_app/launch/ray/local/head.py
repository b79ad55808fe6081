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
from raytrain_app.launch.ray.local.session import end_session, start_ray
from raytrain_app.launch.request import Request
from raytrain_app.planning.choices import usable_cores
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


def _serve(parent: Connection, request: Request) -> None:
    def end_with_parent() -> None:
        with suppress(EOFError, OSError):
            while parent.recv():
                stop.set()
        end()

    def end() -> None:
        assert request.rendezvous
        end_session(os.getsid(0), request.rendezvous)
        os._exit(0)

    assert request.rendezvous
    with open_log(request.log) as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    protect_output()
    os.register_at_fork(after_in_child=parent.close)  # or the parent would not notice this process ending
    stop = threading.Event()
    watchdog = threading.Thread(target=end_with_parent, daemon=True)
    try:
        import ray

        from raytrain_app.launch.ray.supervisor import Supervisor

        python = fork_server.start(request.rendezvous, Path(ray.__file__).parent, when_orphaned=end)
        watchdog.start()
        start_ray(request.rendezvous, max(usable_cores(), request.placement.workers), python)
        parent.send(Supervisor(request, parent.send, stop).run())
    except RaytrainError as error:
        parent.send(error)
    except BaseException as error:
        traceback.print_exc()
        parent.send(out_of_space(error) or RunError(f"Ray failed: {first_line(error)}. See {request.log}"))
    if watchdog.is_alive():
        watchdog.join()


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    os.environ.pop("GLIBC_TUNABLES", None)  # already in effect for the forks, and not meant for Ray's servers
    _preload([*_LIBRARIES, *sys.argv[2:]])
    connection = Connection(int(sys.argv[1]))
    _serve(connection, connection.recv())
