"""How many tokens a reply may have. Unless the job says, that follows from the replies in its data."""

from collections.abc import Iterable

import numpy as np

from raytrain_app.config.schema.job import Job
from raytrain_app.data.dataset import Examples
from raytrain_app.data.examples import IGNORED

WITHOUT_DATA = 1024
_AT_LEAST = 128
_MARGIN = 1.5
_EXAMPLES_READ = 1000  # those with the most targets


def longest_reply(datasets: Iterable[Examples]) -> int:
    """Returns the most target tokens in a row that an example has."""
    longest = 0
    for examples in datasets:
        for example in examples.take(np.argsort(-examples.target_counts(), kind="stable")[:_EXAMPLES_READ]):
            edges = np.flatnonzero(np.diff(example.labels != IGNORED, prepend=False, append=False))
            longest = max(longest, int((edges[1::2] - edges[::2]).max(initial=0)))
    return longest


def eval_limit(job: Job, longest: int | None) -> int:
    """Returns the limit in an evaluation. `longest` is the run's `Record.longest_reply`."""
    return _limit([job.eval.max_new_tokens, job.sampling.max_new_tokens], longest)


def sampling_limit(job: Job, longest: int | None) -> int:
    """Returns the limit in `predict` and `generate`."""
    return _limit([job.sampling.max_new_tokens, job.eval.max_new_tokens], longest)


def chat_limit(job: Job, longest: int | None) -> int:
    """Returns the limit in `chat`, whose user may ask for more than the data ever did."""
    if job.sampling.max_new_tokens != "auto":
        return job.sampling.max_new_tokens
    return max(WITHOUT_DATA, sampling_limit(job, longest))


def cut_replies_note(cut: int, replies: int, limit: int, key: str) -> str:
    which = f"{cut:,} of {replies:,} replies" if replies > 1 else "the reply"
    verb = "was" if cut == 1 else "were"
    return f"Warning: {which} {verb} cut at {limit:,} tokens, or at the model's own length; for more, raise {key}."


def _limit(settings: list[int | str], longest: int | None) -> int:
    from_data = max(_AT_LEAST, int(_MARGIN * longest)) if longest else WITHOUT_DATA
    return next((each for each in settings if isinstance(each, int)), from_data)
