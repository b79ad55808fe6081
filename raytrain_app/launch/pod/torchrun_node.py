"""The first process of a Kubeflow pod. It runs torchrun, and exits with a code that says how the command ended.

torchrun itself exits with 0 after a stop, and with 1 after an eviction, an invalid job and a failure alike.
"""

import subprocess
import sys
import time
from collections.abc import Sequence

from raytrain_app.launch.pod import error_log
from raytrain_app.launch.pod.endings import FINAL, Ending, forget_ending, record, recorded_ending
from raytrain_app.launch.pod.first_process import Termination, wait_until

_SECONDS_BEFORE_RESTART = 3  # or the next torchrun might join the store of the last one, on the first node


def main(command: Sequence[str]) -> int:
    termination = Termination()
    earlier = recorded_ending()
    if earlier in FINAL:  # a PyTorchJob restarts its containers whatever their exit code, until its limit
        print(f"The job has already ended as {earlier.name.lower()}, so it does not start again.", file=sys.stderr)
        return earlier
    while not termination.is_asked:
        forget_ending()
        started = time.time()
        torchrun = subprocess.Popen(command)
        termination.wait_for(torchrun)
        torchrun.terminate()
        has_failed = torchrun.wait() != 0
        logged = error_log.logged_since(started) if has_failed and not recorded_ending() else None
        if logged and logged.is_final:  # in another pod, for which this one would wait after its restart
            record(Ending.INVALID)
        ending = recorded_ending()
        if ending in FINAL:
            return ending
        if not has_failed or (termination.is_asked and ending is Ending.FINISHED):
            return Ending.FINISHED
        if ending is not Ending.INTERRUPTED and not termination.is_asked:
            return 1
        # The run was saved because another pod is leaving. An operator would count this container's exit as a failure.
        wait_until(lambda: termination.is_asked, _SECONDS_BEFORE_RESTART)
    return Ending.INTERRUPTED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
