"""The file in the storage that keeps the error which ended a pod's command, and tells the job's other pods of it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from raytrain_app.config.secrets import without_secrets
from raytrain_app.errors import RaytrainError
from raytrain_app.storage.location import Location

ERROR_LOG = "RAYTRAIN_ERROR_LOG"  # a manifest names the file here, since an error may come before the run has a folder
_TIME = "%Y-%m-%d %H:%M:%S %Z"
_FINAL = ", not to be retried"


@dataclass(frozen=True)
class LoggedError:
    is_final: bool


def keep(error: RaytrainError, started: float) -> None:
    """Writes the error, unless the log has one from after `started`.

    One rank's error makes the others fail too, so the first has the cause.
    """
    log = os.environ.get(ERROR_LOG)
    if not log or logged_since(started):
        return
    heading = datetime.now(UTC).strftime(_TIME) + (_FINAL if error.is_final else "")
    text = f"{heading}\n{without_secrets(str(error))}\n"
    with suppress(OSError, RaytrainError):  # the storage may be what is wrong
        Location.of(log).write_bytes(text.encode(errors="backslashreplace"))


def logged_since(started: float) -> LoggedError | None:
    """Returns the log's error, unless it is from before `started`, and so from an earlier attempt or job."""
    with suppress(KeyError, OSError, ValueError, RaytrainError):
        heading = Location.of(os.environ[ERROR_LOG]).read_bytes().partition(b"\n")[0].decode()
        written = datetime.strptime(heading.removesuffix(_FINAL), _TIME).replace(tzinfo=UTC)
        if written.timestamp() >= int(started):
            return LoggedError(is_final=heading.endswith(_FINAL))
    return None
