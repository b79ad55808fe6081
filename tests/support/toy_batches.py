"""A whole batch source in one file. Each step has one more row than the last, which only its state can tell."""

from unittest.mock import patch

from raytrain_app.training import batches


class Growing:
    def __init__(self, worker):
        self._worker, self._rows = worker, 0

    def take(self, step, save):
        self._rows += 1
        examples = self._worker.spec.train.take_rows(range(self._rows))
        return batches.StepBatch(examples, examples, self._worker.engine.micro_batches(examples))

    def prefetch(self, step):
        pass

    def state(self):
        return {"rows": self._rows}

    def restore(self, state):
        self._rows = state["rows"]


def registered():
    return [patch.dict(batches.BATCH_SOURCES, rows=f"{__name__}:Growing")]
