"""The objectives and optimizers that a job can name.

The tables hold import paths, so that a job file is checked without importing torch.
"""

OBJECTIVES = {
    "sft": "raytrain_app.objectives.sft.settings:SftSettings",
    "dpo": "raytrain_app.objectives.preference.settings:DpoSettings",
    "simpo": "raytrain_app.objectives.preference.settings:SimpoSettings",
    "orpo": "raytrain_app.objectives.preference.settings:OrpoSettings",
    "kto": "raytrain_app.objectives.preference.settings:KtoSettings",
    "reward": "raytrain_app.objectives.reward.settings:RewardSettings",
    "distill": "raytrain_app.objectives.distill.settings:DistillSettings",
    "grpo": "raytrain_app.objectives.grpo.settings:GrpoSettings",
    "classify": "raytrain_app.objectives.classify.settings:ClassifySettings",
}

OPTIMIZERS = {
    "adamw": "raytrain_app.training.optim.adamw:AdamW",
    "adamw8bit": "raytrain_app.training.optim.adamw8bit:AdamW8bit",
    "muon": "raytrain_app.training.optim.muon:Muon",
}
