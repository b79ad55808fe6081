"""What every objective that samples its own replies has in common."""

from abc import abstractmethod
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from raytrain_app.config.schema.job import Job
from raytrain_app.config.schema.online import OnlineSettings
from raytrain_app.data.formats.forms import Forms
from raytrain_app.data.formats.questions import Questions
from raytrain_app.objectives.base import MESSAGES, Objective
from raytrain_app.objectives.online import prompts

OnlineSettingsT = TypeVar("OnlineSettingsT", bound=OnlineSettings)


class OnlineObjective(Objective[OnlineSettingsT]):
    """Its rows are prompts. The examples that its loss is given are sampled replies, each with `Example.sampled`."""

    prediction_columns = (*Objective.prediction_columns, MESSAGES)

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        encode_row = prompts.encode_prompt
        if self.settings.environment:
            encode_row = prompts.encode_for_an_environment
        elif job.has_reward_functions:
            encode_row = prompts.encode_for_functions
        self.encode_row = encode_row  # type: ignore[method-assign]
        if self.settings.has_episodes:
            self.encode_input = prompts.encode_input_of_an_episode  # type: ignore[method-assign]

    def input_forms(self, trained_form: str) -> Forms:
        return Questions(self.job.data, trained_form, needs_a_prompt=not self.settings.environment)

    @abstractmethod
    def advantages(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns each reply's advantage. rewards: [prompts, group size], with NaN where no reward applies."""
