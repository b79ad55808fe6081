"""What a run records of its data, for its report."""

from dataclasses import asdict

import numpy as np

from raytrain_app.prepare.data import Inputs
from raytrain_app.reporting.preview import data_warnings
from raytrain_app.reporting.stored_run import DataSummary


def data_summaries(inputs: Inputs) -> dict[str, DataSummary]:
    """Returns every count of `DataStats` for `train` and `eval`, with the rows `used` and the warnings' `notes`."""
    summaries: dict[str, DataSummary] = {}
    used = {name: len(np.unique(examples.row_numbers())) for name, examples in inputs.examples.items()}
    for name in inputs.examples:
        summary: DataSummary = {"rows": used[name], "used": used[name]}
        prepared = inputs.prepared.get(name)  # eval rows that are split off have no statistics of their own
        if prepared:
            summary |= {key: value for key, value in asdict(prepared.stats).items() if isinstance(value, int)}
            summary["notes"] = list(data_warnings(prepared.stats))
            if inputs.job.data.eval_fraction:
                summary["rows"] = prepared.stats.rows - used["eval"]
        summaries[name] = summary
    return summaries
