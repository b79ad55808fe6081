"""Predicting new rows with a model on the workers."""

from raytrain_app.config.schema.data import Sources
from raytrain_app.config.schema.job import Job
from raytrain_app.launch.commands.context import CommandContext, token_cache
from raytrain_app.prepare.model import warn_of_an_untrained_head
from raytrain_app.prepare.used_model.finished import UsedModel
from raytrain_app.storage.location import Location
from raytrain_app.tools.inference import prediction
from raytrain_app.tools.inference.task import PredictionTask


def predict_rows(
    context: CommandContext, run: UsedModel, job: Job, sources: Sources, output: Location, chooses_resharding: bool
) -> int:
    """Predicts the rows that no earlier command has, writes all of them to `output`, and returns their number."""
    launcher = context.launcher

    def prepare() -> prediction.PreparedPrediction:
        prediction.check_output(output, sources, run)
        run.hold(context.lease, token_cache(context.storage), context.storage / prediction.FOLDER)
        prepared = prediction.prepare_prediction(run, job, sources, context.show, launcher.parallel_map)
        run.hold(context.lease, *prepared.working_files)
        warn_of_an_untrained_head(prepared.spec.source, context.show)
        return prepared

    def finish() -> int:
        count = prediction.write_predictions(prepared, output, context.show)
        context.lease.release()
        prediction.delete_unneeded_files(prepared)
        return count

    prepared = launcher.once(prepare)
    if launcher.once(prepared.parts.missing):
        launcher.run(PredictionTask(prepared.parts, chooses_resharding), prepared.spec, context.show)
    return launcher.once(finish)
