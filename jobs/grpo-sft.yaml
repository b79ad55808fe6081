# Four steps of the quickstart: enough for the model to write JSON, and too few for it to get the event right.
storage: runs
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 16, alpha: 32}
data:
  train: jobs/data/notes-train.jsonl
  system: Turn the note into a calendar event.
  prompt: "{note}"
  completion: "{event}"
train:
  batch_size: 8
  steps: 4
  learning_rate: 1e-3
