"""Episodes: the turns in which a model answers a prompt, with its tools and its environment in between."""

from raytrain_app.errors import UsersCodeError


class EpisodeError(UsersCodeError):
    """A tool or an environment can't be loaded, or an environment failed in a way that the model did not cause."""

    what = "that"
