"""Auditing a job's or a run's training rows, with the workers for their losses."""

from functools import partial

from raytrain_app.errors import JobError
from raytrain_app.launch.commands.context import CommandContext, token_cache
from raytrain_app.storage.layout import AUDITS_FOLDER
from raytrain_app.storage.location import storage_errors
from raytrain_app.tools.audit.files import AuditFiles
from raytrain_app.tools.audit.findings import Findings
from raytrain_app.tools.audit.losses import LossTask
from raytrain_app.tools.audit.preparing import PreparedAudit, prepare_audit
from raytrain_app.tools.audit.subject import Subject
from raytrain_app.tools.audit.summary import Audit


def audit_rows(context: CommandContext, subject: Subject, files: AuditFiles, with_losses: bool) -> Audit:
    launcher = context.launcher
    hold = partial(subject.run.hold, context.lease) if subject.run else lambda *held: context.lease.hold(held)

    def prepare() -> PreparedAudit:
        files.check(subject)
        if with_losses and subject.job.parallel.device == "xla":
            raise JobError("parallel.device: xla gives no row its own loss; use cpu or cuda, or add --no-loss.")
        hold(token_cache(context.storage), context.storage / AUDITS_FOLDER)
        prepared = prepare_audit(subject, with_losses, context.show, launcher.parallel_map)
        hold(*prepared.working_files)
        files.check_against(prepared)
        return prepared

    def finish() -> Audit:
        findings = Findings.of(prepared, context.show)
        return Audit.of(prepared, findings, files.write(prepared, findings, context.show))

    prepared = launcher.once(prepare)
    loss_pass = prepared.loss_pass
    with storage_errors(context.storage):
        if loss_pass and launcher.once(loss_pass.parts.missing):
            launcher.run(LossTask(loss_pass.parts), loss_pass.spec, context.show)
        return launcher.once(finish)
