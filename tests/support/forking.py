"""Runs `ray` so that the node's Python processes are forks of one that has imported the libraries.

A node would otherwise spend most of a test importing torch, in each worker and in each of Ray Train's actors. The local
Ray uses the same fork server. tests/launch/test_submission.py and the Slurm test run on nodes that don't fork.
"""

import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

from raytrain_app.launch.ray.local import fork_server

_LIBRARIES = (
    "raytrain_app.launch.ray.supervisor",
    "raytrain_app.backends.tasks",
    "raytrain_app.backends.fsdp.starting",
    "transformers.models.llama.modeling_llama",
)


def forking_python(folder=None):
    """Starts the fork server, and returns the executable that stands in for Python."""
    # Otherwise Ray's agents would exit on finding that the raylet is not their parent.
    os.environ["RAY_enable_pipe_based_agent_to_parent_health_check"] = "true"  # noqa: SIM112
    import ray

    for name in _LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    folder = Path(folder or tempfile.mkdtemp())
    # Ray starts a worker with the executable of whichever of its processes sets that worker up.
    os.register_at_fork(after_in_child=lambda: setattr(sys, "executable", str(folder / "python")))
    return fork_server.start(folder, Path(ray.__file__).parent, when_orphaned=lambda: None)


if __name__ == "__main__":
    sys.executable = forking_python()
    from ray.scripts.scripts import main

    main()
