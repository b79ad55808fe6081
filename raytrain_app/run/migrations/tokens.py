"""Keeps a stored run on the tokens that it began with, if this release would tokenise its data differently."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace

from raytrain_app.config.schema.data import Sources
from raytrain_app.data.formats.forms import TOKENISED
from raytrain_app.data.preparation import Prepared, Preparer
from raytrain_app.errors import JobError
from raytrain_app.reporting.events import Notice, Report
from raytrain_app.run.folder import Record, RunFolder
from raytrain_app.run.migrations.rules import trains_replies_as_served
from raytrain_app.run.migrations.skipped_rows import EarlierPreparation
from raytrain_app.run.migrations.token_files import EarlierCache
from raytrain_app.run.record import TOKENISATION

_WHY = "this release trains each reply after the prompt that a server builds, through the token at which it stops"


@dataclass(frozen=True)
class StoredTokens:
    """Prepares the data of a run whose record has an earlier `tokenisation`."""

    folder: RunFolder
    record: Record
    report: Report

    def prepare(self, preparer: Preparer, key: str, sources: Sources) -> Prepared:
        prepared = self._prepared(preparer, key, sources)
        return replace(prepared, examples=replace(prepared.examples, joins_rows=False))

    def _prepared(self, preparer: Preparer, key: str, sources: Sources) -> Prepared:
        recorded = self.record.content.get(key)
        try:
            today = preparer.prepare(key, sources)
        except JobError:  # this release may refuse rows that the run began with
            cache = EarlierCache.find(preparer.storage, recorded) if recorded else None
            earlier = self._continued(cache, preparer, key, sources)
            if earlier:
                return earlier
            raise
        if not recorded or recorded == today.fingerprint or set(today.stats.forms) == {TOKENISED}:
            return today
        cache = EarlierCache.find(preparer.storage, recorded)
        if cache:
            earlier = self._continued(cache, preparer, key, sources)
            if earlier is None:  # the data has changed, which the run's identity reports
                return today
            # The earlier tokens may end a reply with a token that must not stop the model.
            stats = replace(
                earlier.stats,
                stop_strings=today.stats.stop_strings,
                special_ids_inside_replies=today.stats.special_ids_inside_replies,
            )
            return replace(earlier, stats=stats)
        recorded_examples = int(recorded.split()[0])
        if recorded_examples not in (today.stats.kept + today.stats.left_out, len(today.examples)):
            return today
        if self.folder.result():
            self.report(Notice(f"{key} can't be compared with the finished run's, whose token cache is gone."))
            return replace(today, fingerprint=recorded)
        raise self._cannot_continue(key, recorded, today.fingerprint)

    def _continued(self, cache: EarlierCache | None, preparer: Preparer, key: str, sources: Sources) -> Prepared | None:
        earlier = cache.prepared(preparer, key, sources) if cache else None
        if earlier:
            self.report(
                Notice(
                    f"The run keeps the tokens of {key} that it began with. A new run would have other tokens, since "
                    f"{_WHY}."
                )
            )
        return earlier

    def _cannot_continue(self, key: str, recorded: str, today: str) -> JobError:
        run = shlex.quote(str(self.folder.path))
        return JobError(
            f"name: {self.folder.path} holds a different run:\n  {key}: was {recorded!r}, now {today!r}\n"
            f"Unless the data has changed, the cause is that {_WHY}. The run's earlier tokens are no longer in the "
            "token cache, so it can't continue, but its progress is not lost. Export its last checkpoint with\n"
            f"  raytrain export {run}\n"
            "and train on from there under a new name, with model.init_from set to the folder that the export prints."
        )


def preparing_for(folder: RunFolder, record: Record, report: Report) -> Callable[[Preparer, str, Sources], Prepared]:
    """Returns the function that tokenises a stored run's data as that run began."""
    if record.tokenisation == TOKENISATION:
        return Preparer.prepare
    if trains_replies_as_served(record.tokenisation):
        return EarlierPreparation(record).prepare
    return StoredTokens(folder, record, report).prepare
