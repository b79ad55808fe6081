"""Data read as a job would read it."""

from raytrain_app.config.schema.data import SourceSection
from raytrain_app.data.readers import open_sources

FORMS = [{"prompt", "completion"}, {"messages"}, {"text"}]
ROWS = [{"prompt": "A café, then?", "completion": 'Say "oui"\nplease'}, {"prompt": "NA", "completion": "007"}]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def opened(path, wanted=FORMS, key="data.train", **options):
    return open_sources(key, SourceSection(path=str(path), **options), wanted)


def read(path, **options):
    """Each row's columns, or the line and problem of a row that has none."""
    rows = opened(path, **options).rows()
    return [f"{row.place.rpartition(', ')[2]}: {row.problem}" if row.problem else row.columns for row in rows]
