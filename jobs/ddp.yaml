# Every worker holds the whole model, and only gradients are exchanged.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: jobs/data/notes-train.jsonl
  prompt: "{note}"
  completion: "{event}"
parallel:
  workers: 4
  shard: none
