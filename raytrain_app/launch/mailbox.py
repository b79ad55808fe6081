"""An actor between the first worker and the supervisor. `ray.train.report` would stop all ranks at a barrier."""


class Mailbox:
    def __init__(self) -> None:
        self._posted: list[bytes] = []
        self._reason: str | None = None

    def post(self, item: bytes) -> None:
        self._posted.append(item)

    def reason_to_stop(self) -> str | None:
        return self._reason

    def collect(self, reason_to_stop: str | None) -> list[bytes]:
        posted, self._posted, self._reason = self._posted, [], reason_to_stop
        return posted
