"""Renders report.html, a single file with no scripts and nothing to fetch."""

from collections.abc import Sequence

import jinja2

from raytrain_app.errors import counted
from raytrain_app.reporting.amounts import cut, figure
from raytrain_app.reporting.page import charts, facts
from raytrain_app.reporting.page.comparison import Comparison
from raytrain_app.reporting.page.curves import charts_of
from raytrain_app.reporting.page.findings import findings_of, verdict_of
from raytrain_app.reporting.page.replies import cards_of
from raytrain_app.reporting.page.scores import scores_of
from raytrain_app.reporting.page.turns import prompt_turns, reply_turns
from raytrain_app.reporting.stored_run import StoredRun


def report_html(stored_runs: Sequence[StoredRun]) -> bytes:
    """Renders the report of one run, or the comparison of several."""
    loader = jinja2.PackageLoader(__name__)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"cut": cut, "figure": figure, "counted": counted, "grouped": "{:,}".format}
    environment.filters |= {"prompt_turns": prompt_turns, "reply_turns": reply_turns}
    environment.globals |= {"frame": charts, "facts": facts}
    if len(stored_runs) > 1:
        template = environment.get_template("comparison.html.jinja")
        html = template.render(comparison=Comparison.of(stored_runs), charts=charts_of(stored_runs))
    else:
        (run,) = stored_runs
        html = environment.get_template("run.html.jinja").render(
            run=run,
            verdict=verdict_of(run),
            findings=findings_of(run),
            scores=scores_of(run),
            cards=cards_of(run),
            charts=charts_of([run]),
        )
    return html.encode(errors="replace")
