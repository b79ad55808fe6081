"""The settings of reward modelling, which has no keys of its own."""

from raytrain_app.objectives.preference.settings import PreferenceSettings


class RewardSettings(PreferenceSettings):
    implementation = "raytrain_app.objectives.reward.objective:RewardModelling"
    title = "Reward modelling"
    head = "score"
    metrics = ("accuracy", "margin", "mean_reward")
    default_learning_rate = 1e-4
