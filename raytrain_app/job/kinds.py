"""The objectives and optimizers that a job can name.

The tables hold import paths, so that a job file is checked without importing torch.
"""

OBJECTIVES = {
    "sft": "raytrain_app.objectives.supervised:Supervised",
}

OPTIMIZERS = {
    "adamw": "raytrain_app.training.optim.adamw:AdamW",
    "adamw8bit": "raytrain_app.training.optim.adamw8bit:AdamW8bit",
    "muon": "raytrain_app.training.optim.muon:Muon",
}
